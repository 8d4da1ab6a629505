"""transcribe.py, written again for CTranslate2, as its guide to Whisper shows."""

import os
from pathlib import Path

import ctranslate2
from converted import converted, tokenizer_of
from generating import options, report
from speech import RATE, clips
from transformers import WhisperFeatureExtractor

NAME = "openai/whisper-tiny"

parser = options(steps=32, by_hand=True)
parser.add_argument("--data", type=Path, required=True)
args = parser.parse_args()
extractor, tokenizer = WhisperFeatureExtractor.from_pretrained(NAME), tokenizer_of(NAME)
model = ctranslate2.models.Whisper(converted(NAME, args.int8), intra_threads=os.cpu_count())
texts = []
for clip in clips(args.data, args.steps):
    features = extractor(clip, sampling_rate=RATE, return_tensors="np").input_features
    encoded = model.encode(ctranslate2.StorageView.from_array(features))
    language, _ = model.detect_language(encoded)[0][0]
    prompt = ["<|startoftranscript|>", language, "<|transcribe|>", "<|notimestamps|>"]
    (result,) = model.generate(encoded, [prompt], beam_size=1, max_length=200)
    texts.append(tokenizer.decode(result.sequences_ids[0]))
report(texts)
