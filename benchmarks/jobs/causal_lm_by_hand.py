"""causal_lm.py with trimmed batches, logits at labelled positions only, and a fused optimizer."""

import corpus
import torch
from causal_lm import BATCH_SIZE, LEARNING_RATE, STEPS, encoded, pretrained
from common import batches, on_device, options, report
from torch.nn import functional as F
from transformers import default_data_collator

args = options(STEPS).parse_args()
tokenizer, model = pretrained(args)
rows = [encoded(tokenizer, text) for text in corpus.sentences()]
optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
total = 0
for padded in batches(rows, BATCH_SIZE, default_data_collator, args):
    longest = padded["attention_mask"].sum(1).max()
    batch = on_device({name: tensor[:, :longest] for name, tensor in padded.items()})
    # No token sees the padding on its right, so no mask is needed. The last predicts nothing.
    hidden = model.transformer(batch["input_ids"][:, :-1], use_cache=False).last_hidden_state
    labels = batch["labels"][:, 1:]
    labelled = labels != -100
    loss = F.cross_entropy(model.lm_head(hidden[labelled]), labels[labelled])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total += loss.item()
report(total / args.steps)
