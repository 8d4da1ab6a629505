"""What the embedding jobs share: their options, their texts and their last lines."""

import argparse

import corpus
import numpy as np

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS, BATCH_SIZE, MOST_TOKENS = 2000, 32, 256


def options():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=TEXTS, help="at most this many batches")
    parser.add_argument("--save", help="a .npy file for the vectors")
    return parser


def texts_for(args):
    return corpus.passages()[: min(TEXTS, args.steps * BATCH_SIZE)]


def report(vectors, args):
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    similarity = vectors @ vectors[0]
    print(f"{len(vectors)} vectors, mean similarity to the first {similarity.mean():.4f}")
    print("its nearest neighbours:", *np.argsort(-similarity)[1:6])
    if args.save:
        np.save(args.save, vectors)
