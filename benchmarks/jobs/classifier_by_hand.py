"""classifier.py with each batch only as long as its longest text, and a fused optimizer."""

import corpus
import torch
from classifier import BATCH_SIZE, LEARNING_RATE, STEPS, accuracy, encoded, pretrained
from common import batches, on_device, options, report
from transformers import DataCollatorWithPadding

parser = options(STEPS)
parser.add_argument("--accuracy", action="store_true", help="score the held-out sentences")
args = parser.parse_args()
tokenizer, model = pretrained(args)
training, held_out = corpus.split()
rows, collate = encoded(tokenizer, training, padding=False), DataCollatorWithPadding(tokenizer)
optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
total = 0
for batch in batches(rows, BATCH_SIZE, collate, args):
    loss = model(**on_device(batch)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total += loss.item()
report(total / args.steps)
if args.accuracy:
    rows = encoded(tokenizer, held_out, padding=False)
    print(f"held-out accuracy {accuracy(model, rows, collate):.4f}")
