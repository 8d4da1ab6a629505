"""Tune distilgpt2 on the last quarter of each sentence. The rest is the prompt, and has no loss."""

import corpus
import torch
from common import DEVICE, batches, on_device, options, report
from transformers import AutoModelForCausalLM, AutoTokenizer, default_data_collator

NAME = "distilbert/distilgpt2"
STEPS, BATCH_SIZE, LEARNING_RATE = 11, 8, 5e-5


def pretrained(args):
    torch.manual_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    dropouts = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], args.dropout)
    return tokenizer, AutoModelForCausalLM.from_pretrained(NAME, **dropouts).to(DEVICE).train()


def encoded(tokenizer, text):
    row = tokenizer(text, padding="max_length", truncation=True, max_length=128)
    length = sum(row["attention_mask"])
    answer = range(length * 3 // 4, length)
    labels = [token if place in answer else -100 for place, token in enumerate(row["input_ids"])]
    return {**row, "labels": labels}


def main():
    args = options(STEPS).parse_args()
    tokenizer, model = pretrained(args)
    rows = [encoded(tokenizer, text) for text in corpus.sentences()]
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    total = 0
    for batch in batches(rows, BATCH_SIZE, default_data_collator, args):
        loss = model(**on_device(batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    report(total / args.steps)


if __name__ == "__main__":
    main()
