"""embed.py sorted by length, in CTranslate2, with a batch on each core and without PyTorch.

CTranslate2 was level with OpenVINO and with a fused model in ONNX Runtime, and its int8 was the
most accurate. The first run converts the model, and later ones find it on disk.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ctranslate2
import numpy as np
from embedding import MOST_TOKENS, NAME, options, report, texts_for
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

BATCH_SIZE, CORES = 16, len(os.sched_getaffinity(0))

parser = options()
parser.add_argument("--int8", action="store_true")
args = parser.parse_args()
precision = "int8" if args.int8 else "float32"
cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
folder = cache / "hotlap-benchmarks" / f"minilm-{precision}"
if not (folder / "model.bin").exists():
    ctranslate2.converters.TransformersConverter(NAME).convert(
        str(folder), quantization=precision, force=True
    )
encoder = ctranslate2.Encoder(str(folder), inter_threads=CORES, intra_threads=1)
tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
tokenizer.no_padding()
tokenizer.enable_truncation(MOST_TOKENS)
rows = [each.ids for each in tokenizer.encode_batch(texts_for(args))]
order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))


def embedded(start):
    batch = [rows[index] for index in order[start : start + BATCH_SIZE]]
    states = np.array(encoder.forward_batch(batch).last_hidden_state)
    return [tokens[: len(row)].mean(0) for tokens, row in zip(states, batch, strict=True)]


with ThreadPoolExecutor(CORES) as pool:
    vectors = np.concatenate(list(pool.map(embedded, range(0, len(rows), BATCH_SIZE))))
report(vectors[np.argsort(order)], args)
