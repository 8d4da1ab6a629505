"""torch.compile."""

import importlib.util
import os
import shutil
import sys
from collections import Counter
from typing import Any

import torch
from torch import nn

from hotlap.errors import HotlapError
from hotlap.knobs.base import NEVER_CALLED, Code, Knob, Role
from hotlap.knobs.layers.gradient_layout import keep_gradients_contiguous
from hotlap.knobs.opportunities import Opportunity, eager_execution, gain_of, saved_by_graph
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward
from hotlap.pytorch.repeats import repeated_blocks
from hotlap.pytorch.tensors import map_tensors
from hotlap.pytorch.weight_watch import WeightWatch
from hotlap.recipe import Value

CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")
_SMALL_BATCH = 4


class Compile(Knob):
    name = "compile"
    summary = "torch.compile, or one of its modes; weights are frozen for inference"
    choices = (
        "off",
        "on",
        *CUDA_GRAPH_MODES,
        "max-autotune-no-cudagraphs",
        "cpp-wrapper",
        "blocks",
    )
    order = 60
    role = Role.BACKEND
    fixes_shapes = True
    slow_calls = 3  # CUDA graphs warm up and record after the first call

    @classmethod
    def parse(cls, value: Value) -> Value:
        return super().parse("on" if value == "default" else value)

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if value == "reduce-overhead" and situation.device != "cuda":
            return "reduce-overhead uses CUDA graphs, which need a CUDA GPU"
        if situation.device in ("cuda", "xpu"):
            return None if importlib.util.find_spec("triton") else "compile needs Triton on a GPU"
        usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
        compiler = os.environ.get("CXX", usual)
        if shutil.which(compiler) is None:
            return f"compile needs a C++ compiler, and {compiler} was not found"
        return None

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        is_frozen = situation.mode == "infer"
        saved = saved_by_graph(situation, calls=0.5, fusing=0.5, convolutions=0.2 * is_frozen)
        gains = {"on": gain_of(saved)}
        with_graphs = gain_of(saved + 0.3 * situation.recording.call_share)
        if situation.device == "cuda":
            gains |= {"reduce-overhead": with_graphs, "max-autotune": 1.0}
        elif is_frozen and situation.batch_size <= _SMALL_BATCH:
            gains["cpp-wrapper"] = with_graphs  # Python's time shows only between tiny kernels
        if 2 * situation.repeated_modules > situation.modules:
            gains["blocks"] = gain_of(saved_by_graph(situation, 0.3, 0.45, convolutions=0.0))
        eager = eager_execution(situation)
        return [Opportunity({cls.name: value}, gain, eager) for value, gain in gains.items()]

    @classmethod
    def preparation_seconds(cls, situation: Situation) -> float:
        shared = situation.repeated_modules if situation.compile_mode == "blocks" else 0
        modules = situation.modules - shared
        return 10 + modules * (0.4 if situation.mode == "train" else 0.15)

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        if value == "blocks":
            advice = "# For each block that the model repeats, such as a transformer's layers:"
            return Code(model=(advice, "#     block.compile()"))
        given = "".join(f", {k}={v!r}" for k, v in _arguments(value).items()).replace("'", '"')
        model = (f"model = torch.compile(model{given})",)
        if situation.mode == "train":
            return Code(model=model)
        freezing = ("torch._inductor.config.freezing = True  # unless the weights change later",)
        return Code(imports=("torch._inductor.config",), process=freezing, model=model)

    def on_process(self) -> None:
        from torch._inductor import metrics

        self._before = {key: _counter(key) for key in ("stats", "graph_break", "unimplemented")}
        self._called, self._kernels_before = False, metrics.generated_kernel_count
        self._why_unfrozen = ""

    def on_model(self, model: nn.Module) -> None:
        if self.context.mode == "train":  # Inductor runs convolutions in channels_last
            keep_gradients_contiguous(model.parameters(), frozen_too=True)

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        from torch._inductor import config

        torch._dynamo.config.suppress_errors = False  # or a failure would run eager, unseen
        if self.context.matching_draws:
            config.fallback_random = True

        groups = repeated_blocks(model) if self.value == "blocks" else []
        for block in (block for group in groups for block in group):
            block.compile()  # not frozen, since the blocks share their code and not their weights
        compiled = forward if groups else _compiled(forward, _arguments(self.value))
        if self.context.mode == "infer" and not groups:
            compiled = _freezing(compiled)
            if not self.context.has_private_weights:
                compiled = self._frozen_while_unchanged(compiled, forward, model)
        graphed = self.value in CUDA_GRAPH_MODES and self.context.device.type == "cuda"

        def compiled_forward(*args: Any, **kwargs: Any) -> Any:
            self._called = True
            if torch.is_grad_enabled():
                keep_gradients_contiguous((*args, *kwargs.values()))
            output = compiled(*args, **kwargs)
            # The next replay of a CUDA graph overwrites its outputs.
            return map_tensors(torch.clone, output) if graphed else output

        return compiled_forward

    def _frozen_while_unchanged(
        self, frozen: Forward, forward: Forward, model: nn.Module
    ) -> Forward:
        from torch._dynamo.utils import counters

        watch: WeightWatch | None = None
        unfrozen: Forward | None = None

        def guarded_forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal watch, unfrozen
            if unfrozen:
                return unfrozen(*args, **kwargs)
            if not watch and torch.is_grad_enabled():  # Inductor freezes nothing then
                return frozen(*args, **kwargs)
            watch = watch or WeightWatch(_constants_of(model))
            if change := watch.obstacle() or watch.change():
                self._why_unfrozen = change
                self.context.on_fall_back(self.name, f"goes on without frozen weights: {change}")
                watch, unfrozen = None, _compiled(forward, _unfrozen_arguments(self.value))
                return unfrozen(*args, **kwargs)
            graphs = counters["stats"]["unique_graphs"]
            try:
                return frozen(*args, **kwargs)
            finally:
                watch.called()
                if counters["stats"]["unique_graphs"] != graphs:  # the call may have filled a cache
                    watch.add(_constants_of(model))

        return guarded_forward

    def compilations(self) -> int:
        return self._since("stats")["unique_graphs"]

    def read_back(self) -> str:
        if not self._called:
            return NEVER_CALLED
        problems = " ".join([*self._since("unimplemented"), *self._since("graph_break")]).lower()
        if "recompile limit" in problems or "recompile_limit" in problems:
            raise HotlapError(
                "torch.compile passed its recompile limit and fell back to eager. "
                "TORCH_LOGS=recompiles shows what keeps changing"
            )
        if not self.compilations():
            fault = "torch.compile captured no graph, so the model ran eager"
            raise HotlapError(": ".join([fault, *graph_break_reasons()[:1]]))
        from torch._inductor import metrics

        kernels = metrics.generated_kernel_count - self._kernels_before
        breaks = self._since("graph_break").total()
        effect = (
            f"graphs: {self.compilations()}, graph breaks: {breaks}, generated kernels: {kernels}"
        )
        return effect + (f"; not frozen, since {self._why_unfrozen}" if self._why_unfrozen else "")

    def _since(self, key: str) -> Counter[str]:
        return _counter(key) - self._before[key]


def _constants_of(model: nn.Module) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor):
                found[f"{path}.{name}".lstrip(".")] = value
    return found


def _compiled(forward: Forward, arguments: dict[str, Any]) -> Forward:
    def call_model(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    # Dynamo keeps its cache and its recompile limit per code object: give each model its own.
    call_model.__code__ = call_model.__code__.replace()
    return torch.compile(call_model, **arguments)


def _freezing(compiled: Forward) -> Forward:
    from torch._inductor import config

    def frozen_forward(*args: Any, **kwargs: Any) -> Any:
        # Dynamo reads this flag while tracing, so torch.compile's `options` come too late.
        before, config.freezing = config.freezing, True
        try:
            return compiled(*args, **kwargs)
        finally:
            config.freezing = before

    return frozen_forward


def _unfrozen_arguments(value: Value) -> dict[str, Any]:
    """With the same options, the frames after a graph break would reuse their frozen graphs."""
    arguments = _arguments(value)
    options = arguments.get("options") or torch._inductor.list_mode_options(
        arguments.get("mode", "default")
    )
    return {"options": {**options, "freezing": False}}


def _arguments(value: Value) -> dict[str, Any]:
    if value == "cpp-wrapper":
        return {"options": {"cpp_wrapper": True}}
    return {} if value in ("on", "blocks") else {"mode": value}


def graph_break_reasons() -> list[str]:
    """Of all that this process has compiled, the user's own torch.compile included."""
    breaks = _counter("graph_break").most_common()
    return [f"{reason.strip().splitlines()[0]} ({count}×)" for reason, count in breaks]


def _counter(key: str) -> Counter[str]:
    from torch._dynamo.utils import counters

    return Counter(counters[key])
