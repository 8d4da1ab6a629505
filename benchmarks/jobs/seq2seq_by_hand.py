"""seq2seq.py with each batch's inputs and targets trimmed, and a fused optimizer."""

import torch
from common import batches, on_device, options, report
from seq2seq import BATCH_SIZE, LEARNING_RATE, STEPS, pairs, pretrained
from transformers import default_data_collator

args = options(STEPS).parse_args()
tokenizer, model = pretrained(args)
optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
total = 0
for padded in batches(pairs(tokenizer), BATCH_SIZE, default_data_collator, args):
    inputs, targets = padded["attention_mask"].sum(1).max(), (padded["labels"] != -100).sum(1).max()
    batch = {
        "input_ids": padded["input_ids"][:, :inputs],
        "attention_mask": padded["attention_mask"][:, :inputs],
        "labels": padded["labels"][:, :targets].contiguous(),
    }
    loss = model(**on_device(batch), use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total += loss.item()
report(total / args.steps)
