"""Embed the sentences of Python's documentation with MiniLM."""

import corpus
import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).eval()
texts, vectors = corpus.sentences(), []
with torch.no_grad():
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, return_tensors="pt")
        mask = batch["attention_mask"].unsqueeze(-1)
        vectors.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
vectors = torch.nn.functional.normalize(torch.cat(vectors))
print(f"{len(vectors)} vectors, mean similarity to the first {(vectors @ vectors[0]).mean():.4f}")
