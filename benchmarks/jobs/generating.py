"""What the generation jobs share: their options, their inputs, and their last line."""

import argparse
import hashlib

import corpus

NEW_TOKENS = 64


def options(steps, by_hand=False):
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=steps)
    if by_hand:
        parser.add_argument("--int8", action="store_true")
    return parser


def passages(count, sentences):
    """Runs of consecutive sentences, from all over the text."""
    text = corpus.sentences()
    starts = (index * (len(text) - sentences) // count for index in range(count))
    return [" ".join(text[start : start + sentences]) for start in starts]


def beginnings(count):
    """Each breaks off in a sentence. After a whole one, distilgpt2 only writes empty lines."""
    return [" ".join(each.split()[:-4]) for each in passages(count, sentences=2)]


def report(texts):
    """A digest of each text, without its spaces, which tokenizers tidy in different ways."""
    digests = (hashlib.sha256("".join(text.split()).encode()).hexdigest()[:6] for text in texts)
    print(f"{texts[0]!r}\ntexts {' '.join(digests)}")
