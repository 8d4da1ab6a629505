"""Transcribe clips of speech with whisper-tiny, greedily and one at a time."""

from pathlib import Path

import torch
from generating import options, report
from speech import RATE, clips
from transformers import WhisperForConditionalGeneration, WhisperProcessor

NAME = "openai/whisper-tiny"

parser = options(steps=32)
parser.add_argument("--data", type=Path, required=True)
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
processor = WhisperProcessor.from_pretrained(NAME)
model = WhisperForConditionalGeneration.from_pretrained(NAME).to(device)
texts = []
for clip in clips(args.data, args.steps):
    features = processor(clip, sampling_rate=RATE, return_tensors="pt").input_features
    output = model.generate(features.to(device), max_new_tokens=100)
    texts.append(processor.decode(output[0], skip_special_tokens=True))
report(texts)
