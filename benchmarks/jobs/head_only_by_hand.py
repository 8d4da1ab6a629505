"""head_only.py with no gradients for the weights that are never updated."""

from frozen_head import pretrained
from head_only import SAMPLES, fit
from images import options

args = options(SAMPLES).parse_args()
model = pretrained(args).requires_grad_(False)
model.fc.requires_grad_(True)
fit(args, model)
