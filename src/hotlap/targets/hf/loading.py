"""Loading a config, a tokenizer and a model from a folder. None of the folder's code is run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotlap.errors import BadInput, HotlapError, one_line
from hotlap.targets.hf.files import has_tokenizer
from hotlap.targets.hf.tasks import Task

_SAFELY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_LOADERS = {
    Task.CAUSAL: "AutoModelForCausalLM",
    Task.MASKED: "AutoModelForMaskedLM",
    Task.SEQ2SEQ: "AutoModelForSeq2SeqLM",
    Task.CLASSES: "AutoModelForSequenceClassification",
    Task.SCORES: "AutoModelForSequenceClassification",
}


class MeanPooled(nn.Module):
    """An encoder that gives one vector for each text: the mean over its real tokens."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        states = self.model(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        weights = attention_mask.unsqueeze(-1).to(states.dtype)
        return (states * weights).sum(1) / weights.sum(1)


def load_config(folder: Path, target: str) -> Any:
    with _loading(f"the config of {target}") as transformers:
        config = transformers.AutoConfig.from_pretrained(folder, **_SAFELY)
    if not getattr(config, "vocab_size", None):
        raise _not_text(target)
    return config


def load_tokenizer(folder: Path, target: str) -> Any:
    """None if the folder has none."""
    if not has_tokenizer(folder):
        return None
    with _loading(f"the tokenizer of {target}") as transformers:
        return transformers.AutoTokenizer.from_pretrained(folder, **_SAFELY)


def load_model(
    folder: Path, target: str, config: Any, task: Task, classes: Sequence[str]
) -> tuple[nn.Module, bool]:
    """The model in fp32, and whether some of its weights are untrained."""
    config.use_cache = False  # one pass would keep its keys and values for nothing
    if task.predicts_labels:
        config.id2label = dict(enumerate(classes or ["score"]))
        config.label2id = {name: number for number, name in config.id2label.items()}
        config.problem_type = "single_label_classification" if classes else "regression"
    with _loading(target) as transformers:
        own = (config.architectures or [""])[0]
        is_own = task is Task.OWN_HEAD or own.endswith("EncoderModel")
        loader = getattr(transformers, _LOADERS.get(task) or (own if is_own else "AutoModel"))
        model, report = loader.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            weights_only=True,
            ignore_mismatched_sizes=task.predicts_labels,
            output_loading_info=True,
            **_SAFELY,
        )
    if model.main_input_name != "input_ids":
        raise _not_text(target)
    if model.can_generate():
        model.generation_config.use_cache = True
    if task is Task.EMBEDDINGS:
        return MeanPooled(model).eval(), any("pooler" not in key for key in report["missing_keys"])
    return model, bool(report["missing_keys"] or report["mismatched_keys"])


def _not_text(target: str) -> BadInput:
    return BadInput(f"{target} is not a model of text alone. Give hotlap a script that runs it")


@contextmanager
def _loading(what: str) -> Iterator[Any]:
    """transformers, without its bars and tables, and with its errors as bad input."""
    import transformers

    logging: Any = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except (HotlapError, MemoryError):
        raise
    except Exception as error:
        if "allocate memory" in str(error):
            raise
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{what} needs code from its own repository, which hotlap never runs. "
                "Load it in a script of your own, and give hotlap that"
            ) from None
        raise BadInput(f"can't load {what}: {one_line(error)}") from None
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
