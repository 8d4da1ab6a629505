"""The facts about a machine and a workload that decide which knobs are available."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.utils.data import DataLoader

from hotlap.data.fetching.trying import Savings
from hotlap.data.images import ImageDataset
from hotlap.engines.onnx_model import OnnxModel
from hotlap.generation.facts import Generating
from hotlap.generation.hooks import generators_in
from hotlap.knobs.recording import Recording
from hotlap.machine import devices, limits
from hotlap.pytorch.repeats import repeated_blocks
from hotlap.recipe import Mode, Value


def _architecture(model: nn.Module) -> str:
    layers = [type(module).__name__ for module in model.modules()]
    weights = [(each.numel(), each.requires_grad) for each in model.parameters()]
    return hashlib.sha256(repr([layers, weights]).encode()).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Situation:
    mode: Mode
    device: str = "cpu"
    device_counts: dict[str, int] = field(default_factory=lambda: {"cpu": 1})
    precisions: dict[str, frozenset[str]] = field(default_factory=dict)
    cores: int = 1
    threads: int = 1
    given_threads: int | None = None  # by the recipe

    # The defaults describe a workload for which every knob is available.
    has_loader: bool = True
    workers: int = 0
    # Comments on what plain PyTorch needs before this data set can have workers.
    advice_for_workers: tuple[str, ...] = ()
    optimizer: str = "Adam"
    optimizers: int = 1
    is_fused: bool = False
    has_conv2d: bool = True
    is_mostly_linear: bool = False
    is_onnx_file: bool = False
    # The model has Hugging Face's `generate`, whether or not the job calls that.
    can_generate: bool = False
    is_script: bool = False
    # The knobs that the script sets up itself.
    scripts_own: frozenset[str] = frozenset()
    engine: str = "torch"
    compile_mode: str = "off"
    # The settings of the recipe that are switched on.
    settings: Mapping[str, Value] = field(default_factory=dict)
    # The half precision that the engine computes in, if any.
    amp: str = ""
    engine_tf32: bool = False
    # How many pieces of a batch the engine runs at a time, and their size if there are several.
    streams: int = 1
    piece_size: int | None = None
    modules: int = 1
    # Those in blocks that only repeat an earlier block.
    repeated_modules: int = 0
    parameters: int = 0
    # The same for two models whose layers and weights have the same kinds and sizes.
    architecture: str = ""
    batch_size: int = 1
    recording: Recording = field(default_factory=Recording)
    # The first step's use of Hugging Face's `generate`, if it had one.
    generating: Generating | None = None
    # How long decoding all the images would take; None where hotlap doesn't load them itself.
    decoding_seconds: float | None = 0.0
    # What a few samples of the user's own data set showed.
    savings: Savings = field(default_factory=Savings)

    def is_native(self, precision: str) -> bool:
        return precision in self.precisions.get(self.device, ())

    @classmethod
    def of_machine(cls, mode: Mode, device: torch.device) -> "Situation":
        counts = devices.device_counts()
        return cls(
            mode=mode,
            device=device.type,
            device_counts=counts,
            precisions={kind: devices.native_precisions(torch.device(kind)) for kind in counts},
            cores=limits.usable_cores(),
            threads=torch.get_num_threads(),
        )

    def with_workload(
        self, model: nn.Module, data: object, optimizer: torch.optim.Optimizer | None
    ) -> "Situation":
        images = getattr(data, "dataset", None)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        in_matrices = sum(p.numel() for p in model.parameters() if p.ndim == 2)
        return replace(
            self,
            decoding_seconds=0.0 if isinstance(images, ImageDataset) else None,
            has_loader=isinstance(data, DataLoader),
            workers=getattr(data, "num_workers", 0),
            optimizer=type(optimizer).__name__,
            is_fused=bool(optimizer and all(g.get("fused") for g in optimizer.param_groups)),
            has_conv2d=any(parameter.ndim == 4 for parameter in model.parameters()),
            is_mostly_linear=2 * in_matrices >= parameters,
            is_onnx_file=isinstance(model, OnnxModel),
            can_generate="" in generators_in(model),
            parameters=parameters,
            repeated_modules=sum(
                1 for group in repeated_blocks(model) for each in group[1:] for _ in each.modules()
            ),
            architecture=_architecture(model),
            modules=sum(1 for _ in model.modules()),
        )
