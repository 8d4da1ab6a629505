"""Fine-tune MiniLM on generated sentences with the Hugging Face Trainer."""

import tempfile

from sentences import labelled
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

NAME = "sentence-transformers/all-MiniLM-L6-v2"
set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = [
    {**tokenizer(text, padding="max_length", max_length=128), "labels": label}
    for text, label in labelled(384)
]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=8, num_train_epochs=1, save_strategy="no"
    )
    model = AutoModelForSequenceClassification.from_pretrained(NAME)
    print(f"loss {Trainer(model, arguments, train_dataset=rows).train().training_loss:.4f}")
