"""continue_texts.py, written again for CTranslate2. It imports neither torch nor transformers."""

import os

import ctranslate2
from converted import converted, tokenizer_of
from generating import NEW_TOKENS, beginnings, options, report

parser = options(steps=20, by_hand=True)
parser.add_argument("--model", default="distilbert/distilgpt2")
args = parser.parse_args()
tokenizer = tokenizer_of(args.model)
generator = ctranslate2.Generator(converted(args.model, args.int8), intra_threads=os.cpu_count())
texts = []
for prompt in beginnings(args.steps):
    (result,) = generator.generate_batch(
        [tokenizer.encode(prompt).tokens], max_length=NEW_TOKENS, include_prompt_in_result=False
    )
    texts.append(tokenizer.decode(result.sequences_ids[0]))
report(texts)
