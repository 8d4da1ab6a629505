"""For the jobs by hand: a model in CTranslate2's format, converted by the first run and kept."""

from pathlib import Path
from tempfile import gettempdir

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer


def converted(name, int8):
    precision = "int8" if int8 else "float32"
    folder = Path(gettempdir(), "hotlap-by-hand", f"{name.replace('/', '-')}-{precision}")
    if not (folder / "model.bin").exists():
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(name).convert(str(folder), quantization=precision, force=True)
    return str(folder)


def tokenizer_of(name):
    """Without transformers, whose import would take seconds."""
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
