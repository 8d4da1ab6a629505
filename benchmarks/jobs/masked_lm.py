"""Go on training DistilBERT as a masked language model, with 15% of the tokens masked."""

import corpus
import torch
from common import DEVICE, batches, on_device, options, report
from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

NAME = "distilbert/distilbert-base-uncased"
STEPS, BATCH_SIZE, LEARNING_RATE = 15, 8, 5e-5


def pretrained(args):
    torch.manual_seed(args.seed)
    model = AutoModelForMaskedLM.from_pretrained(
        NAME, dropout=args.dropout, attention_dropout=args.dropout
    )
    return AutoTokenizer.from_pretrained(NAME), model.to(DEVICE).train()


def masked_batches(tokenizer, args):
    rows = [
        tokenizer(
            text, padding="max_length", truncation=True, max_length=128, return_token_type_ids=False
        )
        for text in corpus.sentences()
    ]
    # A seed gives the masks a generator of their own, but 0 counts as no seed.
    collate = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15, seed=args.seed + 1)
    return batches(rows, BATCH_SIZE, collate, args)


def main():
    args = options(STEPS).parse_args()
    tokenizer, model = pretrained(args)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    total = 0
    for batch in masked_batches(tokenizer, args):
        loss = model(**on_device(batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    report(total / args.steps)


if __name__ == "__main__":
    main()
