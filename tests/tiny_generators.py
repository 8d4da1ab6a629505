"""Tiny models that generate, their prompts, and a way to put a recipe on one."""

import copy
from pathlib import Path
from tempfile import gettempdir

import torch
from tiny_transformers import PAD, VOCABULARY, hugging_face, padded

from hotlap.knobs import registry
from hotlap.knobs.base import Context
from hotlap.knobs.settings import Settings

END = 2
# Whisper's special tokens, in their usual order.
_END_OF_TEXT, _START, _LANGUAGES, _TRANSCRIBE, _NO_TIMESTAMPS = 100, 101, (102, 103), 104, 109


def generator(kind):
    """Its texts vary, and some of them end early."""
    if kind == "whisper":
        return _whisper()
    model = hugging_face(kind, "translate" if kind in ("t5", "bart") else "causal").eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 2 and kind in ("t5", "bart"):
                weight.normal_(0, 1.0 if "shared" in name else 0.5)
        model.get_output_embeddings().weight[END] *= 1.6
    return model


def _whisper():
    import transformers

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()},
        **dict.fromkeys(["eos_token_id", "pad_token_id", "bos_token_id"], _END_OF_TEXT),
        vocab_size=VOCABULARY,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=20,
        decoder_start_token_id=_START,
        begin_suppress_tokens=None,
        init_std=0.4,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.update(
        allow_custom_entries=True,
        _from_model_config=False,
        is_multilingual=True,
        no_timestamps_token_id=_NO_TIMESTAMPS,
        lang_to_id=dict(zip(["<|en|>", "<|de|>"], _LANGUAGES, strict=True)),
        task_to_id={"transcribe": _TRANSCRIBE},
        suppress_tokens=list(range(_START, VOCABULARY)),
        begin_suppress_tokens=[7, _END_OF_TEXT],
    )
    return model


def prompts(model, seed=0, lengths=(5, 9, 3)):
    if model.config.model_type == "whisper":
        draws = torch.Generator().manual_seed(seed)
        return {"input_features": torch.randn(len(lengths), 8, 40, generator=draws)}
    left = not model.config.is_encoder_decoder
    batch = padded(left=left, seed=seed, lengths=lengths, positions=max(lengths))
    return batch | {"pad_token_id": PAD}


def under(recipe, model):
    """A copy of the model with the recipe, and its settings."""
    context = Context("infer", torch.device("cpu"), Path(gettempdir()))
    settings, tuned = Settings(registry.resolve(recipe), context), copy.deepcopy(model)
    settings.on_model(tuned)
    return tuned, settings
