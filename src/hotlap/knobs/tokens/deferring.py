"""What the knobs share that defer a model's operators. Together they defer each call once."""

from typing import Any

from torch import nn

from hotlap.deferred.tape import Savings, Tally
from hotlap.knobs import registry
from hotlap.knobs.base import NEVER_CALLED, NO_EFFECT, Code, Knob
from hotlap.knobs.execution.cuda_graph import CudaGraph
from hotlap.knobs.situation import Situation
from hotlap.pytorch.calls import Forward
from hotlap.recipe import Value, label


class Deferral(Knob):
    order = 62  # outside a backend, and inside the knobs that choose kernels
    hides_layers = needs_hotlap = True

    @classmethod
    def defers(cls, value: Value) -> bool:
        return True

    @classmethod
    def unavailable(cls, value: Value, situation: Situation) -> str | None:
        if situation.device not in ("cpu", "cuda"):
            return f"{cls.name} is for the CPU and CUDA"
        if cls.defers(value) and situation.is_onnx_file:
            return f"{cls.name}={value} needs a PyTorch model, and the target is an ONNX file"
        for name, setting in situation.settings.items():
            other = registry.find_knob(name)
            if issubclass(other, Deferral) and cls.defers(value) and not other.defers(setting):
                return f"{cls.name}={value} goes with {name}=pack, and not with {name}={setting}"
            if other is CudaGraph or (cls.defers(value) and other.role.is_backend):
                return f"{cls.name}={value} decides at each call what to run, which {name} can't"
        return None

    @classmethod
    def can_be_handed_back(cls, situation: Situation) -> bool:
        """A workload's inference model is handed back as a file, which can't defer."""
        return situation.is_script or situation.mode == "train"

    @classmethod
    def code(cls, value: Value, situation: Situation) -> Code:
        recipe = label({cls.name: value})
        line = f'hotlap.use("{recipe}", mode="{situation.mode}")  # it has no short form'
        return Code(imports=("hotlap",), process=(line,))

    def around_forward(self, forward: Forward, model: nn.Module) -> Forward:
        # Importing it takes about a second, for torch.compile's sake.
        from hotlap.deferred.calls import Calls, Setup

        if isinstance(forward, Calls):
            return forward
        context, recipe = self.context, self.context.recipe
        packs, logits = recipe.get("padding") == "pack", recipe.get("logits", "all")
        fuses = recipe.get("attention") == "fused"
        setup = Setup(
            Savings(packs, packs or logits != "all", fuses, chunks=logits == "chunked"),
            is_counted=lambda: not context.is_checking,
            on_giving_way=self._give_way,
            reads_outputs=not (context.is_script or context.mode == "train"),
        )
        calls = self.calls(forward, model, setup)
        context.deferred.append(calls.account)
        return calls

    def calls(self, forward: Forward, model: nn.Module, setup: Any) -> Any:
        from hotlap.deferred.calls import DeferredCalls

        return DeferredCalls(forward, model, setup)

    def compilations(self) -> int:
        return sum(account.comparisons for account in self.context.deferred)

    def read_back(self) -> str:
        total, accounts = Tally(), self.context.deferred
        for tally in (tally for account in accounts for tally in account.tallies()):
            total.add(tally)
        if not any(account.calls for account in accounts):
            return NEVER_CALLED
        return self.described(total) or NO_EFFECT + (total.obstacle or self.why_no_opportunity)

    def described(self, tally: Tally) -> str:
        """What it saved, if anything."""
        raise NotImplementedError

    def _give_way(self, reason: str) -> None:
        if self.context.is_real:
            self.say(f"leaves calls to the model's own code: {reason}", kind="own code")
