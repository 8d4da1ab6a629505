"""A small BERT under the Hugging Face Trainer, on generated tokens. Nothing is downloaded."""

import argparse

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=100)
args = parser.parse_args()

torch.manual_seed(0)
tokens = torch.randint(100, (288, 16))
examples = [{"input_ids": row, "labels": row[0] % 2} for row in tokens]

config = BertConfig(
    vocab_size=100,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=128,
)
trainer = Trainer(
    BertForSequenceClassification(config),
    TrainingArguments(
        "bert-output",
        num_train_epochs=args.epochs,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
    ),
    train_dataset=examples[:256],
    eval_dataset=examples[256:],
)
trainer.train()
trainer.save_model()
