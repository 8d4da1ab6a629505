"""Leaving out the gradients that nobody reads, and the zeros in those of embeddings."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from hotlap.errors import Rejected
from hotlap.knobs.base import NO_EFFECT, Code
from hotlap.knobs.opportunities import Bottleneck, Opportunity, relieving
from hotlap.knobs.reuse.eager_only import NEEDS_EAGER, EagerOnly, unless_compiling
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward
from hotlap.recipe import Value
from hotlap.report.text import plural
from hotlap.unread.idle import IdleGradients
from hotlap.unread.sparse import SparseGradients, tables_of

_LEAST_SHARE = 0.03
_FREEZING = """\
held = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
for weight in model.parameters():
    if id(weight) not in held:  # nor in any other optimizer
        weight.requires_grad_(False)"""
_SPARSE = """\
for module in model.modules():
    if isinstance(module, torch.nn.Embedding):
        module.sparse = True  # the same update only for SGD without momentum or weight decay"""


class Gradients(EagerOnly):
    name = "gradients"
    summary = "Skip the gradients of weights that no optimizer holds and nobody reads"
    choices = ("off", "needed")
    order = 46
    slow_calls = 2
    why_no_opportunity = "every weight that gets a gradient is in an optimizer"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        recording = situation.recording
        waste = recording.operators.waste
        share = waste.idle * recording.phase_share("backward")
        found = Bottleneck(
            "idle-gradients",
            "Gradients are computed for weights that no optimizer holds. "
            "Freeze those with requires_grad_(False).",
            f"the gradients of {plural(waste.idle_weights, 'such weight')} take "
            f"{share:.0%} of the step",
            share,
        )
        return [relieving({cls.name: "needed"}, found, 1.0)] if share >= _LEAST_SHARE else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(optimizer=tuple(_FREEZING.splitlines()))

    def on_process(self) -> None:
        self._idle = IdleGradients(self.give_way)
        if self.is_captured:
            self._idle.obstacle = NEEDS_EAGER

    def on_model(self, model: nn.Module) -> None:
        self._idle.add_model(model)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._idle.add_optimizer(optimizer)

    def check(self) -> str:
        if self._idle.late_read:
            raise Rejected(self._idle.late_read)
        return "nothing read the skipped gradients" if self._idle.passes else ""

    def read_back(self) -> str:
        idle = self._idle
        if idle.obstacle or not idle.passes:
            return NO_EFFECT + (idle.obstacle or self.why_no_opportunity)
        return f"the gradients of {plural(idle.weights, 'weight')} were skipped"


class Embeddings(EagerOnly):
    name = "embeddings"
    summary = "Sparse gradients for embeddings, where plain SGD makes the same update from them"
    choices = ("off", "sparse")
    order = 47
    slow_calls = 2
    why_no_opportunity = "no large embedding is trained by SGD without momentum or weight decay"

    @classmethod
    def opportunities(cls, situation: Situation) -> list[Opportunity]:
        recording = situation.recording
        if not (tables := recording.operators.waste.sparse_tables):
            return []
        in_tables = sum(rows * width for rows, width in tables) / max(situation.parameters, 1)
        share = recording.share(
            lambda operator: (
                operator.name == "embedding_dense_backward" and operator.output in tables
            )
        )
        share += min(in_tables, 1.0) * recording.phase_share("optimizer")
        found = Bottleneck(
            "dense-embeddings",
            "Each step writes and applies a gradient for every row of an embedding, though it "
            "uses few of them. Make it with sparse=True.",
            f"those gradients and their updates take {share:.0%} of the step",
            share,
        )
        return [relieving({cls.name: "sparse"}, found, 0.9)] if share >= _LEAST_SHARE else []

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        return Code(model=tuple(_SPARSE.splitlines()))

    def on_process(self) -> None:
        self._sparse = SparseGradients(self.give_way)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._sparse.add_optimizer(optimizer)

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        tables, sparse = tables_of(model), self._sparse
        # Loss scaling for fp16 reads and edits the gradients as they arrive.
        if not (tables and self.runs_eagerly(model)) or self.context.recipe.get("amp") == "fp16":
            return forward

        def sparse_forward(*args: Any, **kwargs: Any) -> Any:
            with sparse.during_call(tables):
                return forward(*args, **kwargs)

        return unless_compiling(sparse_forward, forward)

    def read_back(self) -> str:
        if self._sparse.obstacle or not self._sparse.sparse_updates:
            return NO_EFFECT + (self._sparse.obstacle or self.why_no_opportunity)
        return "SGD updated embeddings from sparse gradients"
