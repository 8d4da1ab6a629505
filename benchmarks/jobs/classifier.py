"""Fine-tune MiniLM to tell which part of the documentation a sentence is from."""

import corpus
import torch
from common import DEVICE, batches, on_device, options, report
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

NAME = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH_SIZE, LEARNING_RATE = 48, 16, 1e-4


def pretrained(args):
    torch.manual_seed(args.seed)
    model = AutoModelForSequenceClassification.from_pretrained(
        NAME,
        num_labels=len(corpus.PARTS),
        hidden_dropout_prob=args.dropout,
        attention_probs_dropout_prob=args.dropout,
    )
    return AutoTokenizer.from_pretrained(NAME), model.to(DEVICE).train()


def encoded(tokenizer, labelled, padding):
    return [
        {**tokenizer(text, padding=padding, truncation=True, max_length=128), "labels": label}
        for text, label in labelled
    ]


@torch.no_grad()
def accuracy(model, rows, collate):
    model.eval()
    right = 0
    for batch in map(on_device, DataLoader(rows, BATCH_SIZE, collate_fn=collate)):
        right += (model(**batch).logits.argmax(1) == batch["labels"]).sum().item()
    return right / len(rows)


def main():
    parser = options(STEPS)
    parser.add_argument("--padding", choices=["max_length", "longest"], default="max_length")
    parser.add_argument("--accuracy", action="store_true", help="score the held-out sentences")
    args = parser.parse_args()
    tokenizer, model = pretrained(args)
    training, held_out = corpus.split()
    rows, collate = encoded(tokenizer, training, args.padding), DataCollatorWithPadding(tokenizer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    total = 0
    for batch in batches(rows, BATCH_SIZE, collate, args):
        loss = model(**on_device(batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    report(total / args.steps)
    if args.accuracy:
        rows = encoded(tokenizer, held_out, args.padding)
        print(f"held-out accuracy {accuracy(model, rows, collate):.4f}")


if __name__ == "__main__":
    main()
