"""Embed 2,000 passages of Python's documentation with MiniLM, in their given order."""

import torch
from embedding import BATCH_SIZE, MOST_TOKENS, NAME, options, report, texts_for
from transformers import AutoModel, AutoTokenizer

args = options().parse_args()
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).eval()
texts, vectors = texts_for(args), []
with torch.no_grad():
    for start in range(0, len(texts), BATCH_SIZE):
        batch = tokenizer(
            texts[start : start + BATCH_SIZE],
            padding=True,
            truncation=True,
            max_length=MOST_TOKENS,
            return_tensors="pt",
        )
        mask = batch["attention_mask"].unsqueeze(-1)
        vectors.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
report(torch.cat(vectors).numpy(), args)
