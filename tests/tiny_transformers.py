"""Tiny transformers of many architectures, and padded batches for them."""

import copy
import math
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from hotlap.knobs.base import Context
from hotlap.knobs.settings import Settings
from hotlap.pytorch.tensors import tensors_in

VOCABULARY, PAD, LENGTHS, POSITIONS = 120, 0, (5, 14, 3, 9), 16

_BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
_LLAMA = _BERT | {"num_attention_heads": 4, "num_key_value_heads": 2}
_GPT = {"n_embd": 16, "n_layer": 2, "n_head": 2}
_BART = {"d_model": 16} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
_CONFIGS = {
    "bert": _BERT,
    "roberta": _BERT,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "electra": _BERT | {"embedding_size": 8},
    "albert": _BERT | {"embedding_size": 8},
    "mpnet": _BERT,
    "modernbert": _BERT | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 8},
    "deberta-v2": _BERT | _RELATIVE | {"pooler_hidden_size": 16},
    "convbert": _BERT | {"embedding_size": 16},
    "gpt2": _GPT,
    "gptj": _GPT | {"rotary_dim": 4},
    "gpt_neox": _BERT,
    "opt": _BERT | {"ffn_dim": 32, "word_embed_proj_dim": 16},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
    "llama": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 4},
    "gemma2": _LLAMA | {"head_dim": 4, "sliding_window": 4},
    "mixtral": _LLAMA | {"num_local_experts": 2, "output_router_logits": True},
    "t5": _T5 | {"decoder_start_token_id": PAD},
    "bart": _BART,
}
_HEADS = {
    "base": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "answer": "AutoModelForQuestionAnswering",
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "translate": "AutoModelForSeq2SeqLM",
}


def hugging_face(kind, task, dropout=0.0, **options):
    import transformers

    ids = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **_CONFIGS[kind], **ids)
    for name, value in config.to_dict().items():
        if ("dropout" in name or "pdrop" in name) and isinstance(value, float):
            setattr(config, name, dropout)
    config.initializer_range = 0.3  # or attention would be too even to show a mistake
    torch.manual_seed(0)
    return getattr(transformers, _HEADS[task]).from_config(config, **options).train()


def padded(task="base", left=False, seed=0, lengths=LENGTHS, positions=POSITIONS):
    draw = torch.Generator().manual_seed(seed)
    mask = torch.arange(positions) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=draw).masked_fill(~mask, PAD)
    chosen = mask & (torch.rand(mask.shape, generator=draw) < 0.4)
    classes = torch.arange(len(lengths)) % 2
    labels = {
        "base": {},
        "classify": {"labels": classes},
        "tag": {"labels": (ids % 2).masked_fill(~mask, -100)},
        "answer": {"start_positions": classes, "end_positions": classes + 1},
        "masked": {"labels": ids.masked_fill(~chosen, -100)},
        "causal": {"labels": ids.masked_fill(~mask, -100)},
        "translate": {"labels": ids.masked_fill(~mask, -100).flip(0)},
    }
    return {"input_ids": ids, "attention_mask": mask.long(), **labels[task]}


class Translator(nn.Module):
    """nn.Transformer, which makes its masks from the ids."""

    def __init__(self, batch_first):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.out = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.body = nn.Transformer(16, 2, 2, 2, 32, dropout=0.0, batch_first=batch_first)

    def forward(self, source, target):
        arranged = (lambda x: x) if self.body.batch_first else (lambda x: x.transpose(0, 1))
        hidden = self.body(
            arranged(self.embed(source)),
            arranged(self.embed(target)),
            tgt_mask=torch.ones(target.shape[1], target.shape[1], dtype=torch.bool).triu(1),
            src_key_padding_mask=source == PAD,
            tgt_key_padding_mask=target == PAD,
            memory_key_padding_mask=source == PAD,
        )
        return self.out(arranged(hidden))


class Head(nn.Module):
    def __init__(self, width, size, dropout):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(width, size, bias=False) for _ in range(3))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        weights = self.query(x) @ self.key(x).transpose(-2, -1) / math.sqrt(x.shape[-1])
        weights = weights.masked_fill(
            torch.ones(weights.shape[1:], device=x.device).tril() == 0, float("-inf")
        )
        return self.dropout(F.softmax(weights, dim=-1)) @ self.value(x)


class SmallGpt(nn.Module):
    """With attention written out, and a module for each head."""

    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm = nn.Embedding(VOCABULARY, 32), nn.LayerNorm(32)
        self.heads = nn.ModuleList(Head(32, 8, dropout) for _ in range(4))
        self.out = nn.Linear(32, VOCABULARY)

    def forward(self, ids):
        x = self.embed(ids)
        normed = self.norm(x)
        return self.out(x + torch.cat([head(normed) for head in self.heads], dim=-1))


def settings_for(recipe, mode="train", say=lambda message: None):
    context = Context(mode, torch.device("cpu"), Path(), is_script=True, is_real=True)
    context.on_fall_back = lambda name, message: say(message)
    settings = Settings(recipe, context)
    settings.on_process()
    return settings


def tuned(model, recipe, mode="train", say=lambda message: None):
    settings_for(recipe, mode, say).on_model(model)
    return model


def warmed(model, way, batch):
    """For inference, past the calls in which trimming only watches and compares."""
    ours = tuned(copy.deepcopy(model), {"padding": way}, "infer")
    with torch.no_grad():
        for _ in range(2):
            ours(**batch)
    return ours


def work_of(run):
    """The multiply-adds that linear layers really do, as the CPU's kernels report them."""
    with torch.profiler.profile(record_shapes=True, with_flops=True) as profile:
        run()
    return sum(
        event.flops for event in profile.events() if event.name.endswith(("::mm", "::addmm"))
    )


def assert_same_training(model, recipe, step):
    """`step(model)` gives a loss and outputs. These are read in full after the weights changed.

    Returns what the knobs had done before that.
    """
    ours, plain, settings = copy.deepcopy(model), copy.deepcopy(model), settings_for(recipe)
    settings.on_model(ours)
    found, effects = [], {}
    for each in (ours, plain):
        if recipe.get("padding") in ("trim", "group"):
            step(each)  # the first call is only watched
        loss, outputs = step(each)
        loss.backward()
        effects = effects or settings.read_back()
        for weight in each.parameters():
            weight.data.add_(1)
        gradients = {name: weight.grad for name, weight in each.named_parameters()}
        found.append([loss, gradients, [tensor.cumsum(0) for tensor in tensors_in(outputs)]])
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3, equal_nan=True)
    return effects
