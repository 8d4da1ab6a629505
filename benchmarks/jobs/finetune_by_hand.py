"""finetune.py with dynamic padding and a fused optimizer, which recent Trainers use anyway."""

import tempfile

import corpus
from classifier import encoded, pretrained
from common import options, report
from finetune import STEPS, training_arguments
from transformers import DataCollatorWithPadding, Trainer

args = options(STEPS).parse_args()
tokenizer, model = pretrained(args)
rows = encoded(tokenizer, corpus.split()[0], padding=False)
with tempfile.TemporaryDirectory() as folder:
    arguments = training_arguments(folder, args, optim="adamw_torch_fused")
    trainer = Trainer(model, arguments, DataCollatorWithPadding(tokenizer), train_dataset=rows)
    report(trainer.train().training_loss)
