"""masked_lm.py with trimmed batches, logits at labelled positions only, and a fused optimizer."""

import torch
from common import on_device, options, report
from masked_lm import LEARNING_RATE, STEPS, masked_batches, pretrained
from torch.nn import functional as F

args = options(STEPS).parse_args()
tokenizer, model = pretrained(args)
head = torch.nn.Sequential(
    model.vocab_transform, model.activation, model.vocab_layer_norm, model.vocab_projector
)
optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
total = 0
for padded in masked_batches(tokenizer, args):
    longest = padded["attention_mask"].sum(1).max()
    batch = on_device({name: tensor[:, :longest] for name, tensor in padded.items()})
    labels = batch.pop("labels")
    labelled = labels != -100
    hidden = model.distilbert(**batch).last_hidden_state
    loss = F.cross_entropy(head(hidden[labelled]), labels[labelled])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total += loss.item()
report(total / args.steps)
