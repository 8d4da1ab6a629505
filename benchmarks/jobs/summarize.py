"""Summarize passages with t5-small and four beams, with the settings that the model comes with."""

import torch
from generating import NEW_TOKENS, options, passages, report
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google-t5/t5-small"
SEARCH = {"num_beams": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3, "early_stopping": True}

args = options(steps=16).parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSeq2SeqLM.from_pretrained(NAME).to(device)
texts = []
for passage in passages(args.steps, sentences=8):
    inputs = tokenizer(f"summarize: {passage}", truncation=True, return_tensors="pt").to(device)
    output = model.generate(**inputs, **SEARCH, min_length=30, max_new_tokens=NEW_TOKENS)
    texts.append(tokenizer.decode(output[0], skip_special_tokens=True))
report(texts)
