"""The fine-tune of classifier.py, with the Hugging Face Trainer."""

import tempfile

import corpus
from classifier import BATCH_SIZE, LEARNING_RATE, encoded, pretrained
from common import options, report
from transformers import Trainer, TrainingArguments

STEPS = 36


def training_arguments(folder, args, **more):
    return TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        max_steps=args.steps,
        seed=args.seed,
        data_seed=args.seed,
        save_strategy="no",
        **more,
    )


def main():
    args = options(STEPS).parse_args()
    tokenizer, model = pretrained(args)
    rows = encoded(tokenizer, corpus.split()[0], padding="max_length")
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(model, training_arguments(folder, args), train_dataset=rows)
        report(trainer.train().training_loss)


if __name__ == "__main__":
    main()
