"""frozen_head.py with the features computed once."""

import torch
from frozen_head import BATCH_SIZE, LEARNING_RATE, SAMPLES, photos, pretrained
from images import DEVICE, options, report, shuffled, train_epoch
from torch.utils.data import DataLoader, TensorDataset

args = options(SAMPLES).parse_args()
model = pretrained(args).eval()
head, model.fc = model.fc, torch.nn.Identity()
with torch.no_grad():
    pairs = [(model(x.to(DEVICE)), y) for x, y in DataLoader(photos(args), BATCH_SIZE)]
features = TensorDataset(*map(torch.cat, zip(*pairs, strict=True)))
loader = shuffled(features, BATCH_SIZE, args)
optimizer = torch.optim.Adam(head.parameters(), lr=LEARNING_RATE)
report([train_epoch(head, loader, optimizer) for _ in range(args.epochs)])
