"""Tune t5-small to write the sentence that comes next. Inputs are padded to 128, targets to 64."""

from itertools import pairwise

import corpus
import torch
from common import DEVICE, batches, on_device, options, report
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, default_data_collator

NAME = "google-t5/t5-small"
STEPS, BATCH_SIZE, LEARNING_RATE = 16, 8, 3e-4


def pretrained(args):
    torch.manual_seed(args.seed)
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dropout_rate=args.dropout)
    return AutoTokenizer.from_pretrained(NAME), model.to(DEVICE).train()


def encoded(tokenizer, text, following):
    row = tokenizer(f"continue: {text}", padding="max_length", truncation=True, max_length=128)
    target = tokenizer(text_target=following, truncation=True, max_length=64)["input_ids"]
    return {**row, "labels": target + [-100] * (64 - len(target))}


def pairs(tokenizer):
    return [encoded(tokenizer, *pair) for pair in pairwise(corpus.sentences())]


def main():
    args = options(STEPS).parse_args()
    tokenizer, model = pretrained(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    total = 0
    for batch in batches(pairs(tokenizer), BATCH_SIZE, default_data_collator, args):
        loss = model(**on_device(batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    report(total / args.steps)


if __name__ == "__main__":
    main()
