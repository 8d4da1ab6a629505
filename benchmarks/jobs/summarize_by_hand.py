"""summarize.py, written again for CTranslate2. It imports neither torch nor transformers."""

import os

import ctranslate2
from converted import converted, tokenizer_of
from generating import NEW_TOKENS, options, passages, report

NAME = "google-t5/t5-small"
SEARCH = {"beam_size": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3}

args = options(steps=16, by_hand=True).parse_args()
tokenizer = tokenizer_of(NAME)
tokenizer.enable_truncation(512)
translator = ctranslate2.Translator(converted(NAME, args.int8), intra_threads=os.cpu_count())
texts = []
for passage in passages(args.steps, sentences=8):
    tokens = list(map(tokenizer.id_to_token, tokenizer.encode(f"summarize: {passage}").ids))
    (result,) = translator.translate_batch(
        [tokens], **SEARCH, min_decoding_length=29, max_decoding_length=NEW_TOKENS
    )
    texts.append(tokenizer.decode(list(map(tokenizer.token_to_id, result.hypotheses[0]))))
report(texts)
