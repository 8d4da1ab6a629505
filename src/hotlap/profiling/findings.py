"""What a profile means: the costs worth fixing, the largest first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hotlap.errors import first_few
from hotlap.knobs.registry import why_unavailable
from hotlap.knobs.situation import Situation
from hotlap.profiling.recorder import CONVERSIONS
from hotlap.recipe import parse
from hotlap.report import text
from hotlap.results.profile import Finding, Layer, Phases, Step
from hotlap.results.schema import Profile

# Calls that make the host wait for the device.
_SYNCING = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", *CONVERSIONS}
_MIB = 2**20


@dataclass(frozen=True)
class Advisor:
    """`target` is the target and its options, as they would be typed."""

    target: str
    situation: Situation
    graph_breaks: Sequence[str] = ()
    subnormal_paths: Sequence[str] = field(default_factory=list)

    def of_step(self, step: Step, phases: Phases) -> list[Finding]:
        """Those that need no layer pass, which is all that `tune` has."""
        return _ranked(self._of_step(step, phases))

    def of_profile(self, profile: Profile) -> list[Finding]:
        step = self._of_step(profile.step, profile.phases)
        return _ranked([*step, *self._of_layers(profile), *self._of_whole(profile)])

    def _finding(
        self, code: str, message: str, evidence: str, share: float | None, *variants: str
    ) -> Finding:
        """`share` is the part of the step that a perfect fix would remove."""
        variants = tuple(v for v in variants if not why_unavailable(parse(v), self.situation))
        target, dashes, own = self.target.partition(" -- ")
        command = " ".join(["compare" if variants else "profile", target, *variants]) + dashes + own
        settings = [setting for variant in variants for setting in variant.split(",")]
        return Finding(
            code=code,
            message=message,
            evidence=evidence,
            max_gain=None if share is None else 1 / (1 - min(share, 0.99)),
            command=f"hotlap {command}",
            knobs=[setting.partition("=")[0] for setting in settings],
        )

    def _of_step(self, step: Step, phases: Phases) -> Iterator[Finding]:
        here = self.situation
        if (share := (phases.data + phases.transfer) / phases.total) > 0.1:
            workers = max(1, min(here.cores, max(4, 2 * here.workers)))
            pinned = ",pin_memory=on" if here.device == "cuda" else ""
            yield self._finding(
                "input-bound",
                "The model waits for its data. Load in worker processes, or make loading cheaper.",
                f"loading and transfer take {share:.0%} of the step, with {here.workers} workers",
                share,
                *([f"workers={workers}{pinned}"] if here.has_loader else []),
            )
        if (share := phases.optimizer / phases.total) > 0.15:
            yield self._finding(
                "optimizer-heavy",
                "The optimizer takes much of the step. Fuse it, or update less often with "
                "larger batches.",
                f"{here.optimizer} takes {share:.0%} of the step",
                share,
                "fused_optimizer=on",
                f"batch_size={2 * here.batch_size}",
            )
        # Threads take their faults side by side, so this much at most is on the step's path.
        share = step.kernel_seconds / step.seconds
        if here.device == "cpu" and step.page_faults > 1000 and share > 0.04:
            yield self._finding(
                "page-faults",
                "Freed tensors go back to the system, and are faulted in again at every step.",
                f"{step.page_faults:,.0f} page faults and {text.duration(step.kernel_seconds)} "
                "in the kernel a step",
                min(share, 0.9),
                "allocator=on",
            )
        busy = here.threads + (here.workers if phases.data > 0.1 * phases.total else 0)
        if here.device == "cpu" and busy > here.cores:
            yield self._finding(
                "oversubscribed",
                "More threads and workers want to run than there are cores, so they wait on "
                "each other.",
                f"{here.threads} threads and {here.workers} workers on {here.cores} usable cores",
                1 - here.cores / busy,
                f"threads={max(1, min(here.threads, here.cores - (busy - here.threads)))}",
            )
        if step.noise > 0.15:
            yield self._finding(
                "noisy-machine",
                "Step times vary a lot. Trust shares more than times, and use compare for any "
                "claim of speed; this command shows how well it resolves here.",
                f"the middle half of the blocks of steps spans {step.noise:.0%} of the median",
                None,
                "baseline",
            )

    def _of_layers(self, profile: Profile) -> Iterator[Finding]:
        layers, seconds = profile.layers, profile.attributed_seconds

        def share_of(some: Sequence[Layer]) -> float:
            return sum(layer.own_seconds for layer in some) / seconds

        hottest = max(layers, key=lambda layer: layer.own_seconds)
        if share_of([hottest]) > 0.25 and len(profile.calls) > 2:
            bound = f", bound by {hottest.limit.bound}" if hottest.limit else ""
            yield self._finding(
                "hot-layer",
                f"One layer dominates: {text.layer_name(hottest.path)} ({hottest.type}). "
                "Make it smaller, or give it a better kernel.",
                f"its own time is {text.duration(hottest.own_seconds)}, "
                f"{share_of([hottest]):.0%} of the step{bound}",
                share_of([hottest]),
                "compile=on",
            )
        if slowed := [layer for layer in layers if layer.path in self.subnormal_paths]:
            yield self._finding(
                "subnormals",
                "Some layers multiply subnormal numbers (below 1e-38), which many CPUs do slowly. "
                "Zero them, or call torch.set_flush_denormal(True) first thing, and profile again.",
                f"over 1% of the values that go into {_names(slowed)}",
                share_of(slowed),
            )
        if syncs := [layer for layer in layers if layer.functional and layer.type in _SYNCING]:
            on_cpu = self.situation.device == "cpu"
            yield self._finding(
                "host-sync",
                "The forward pass reads tensor values into Python, which stalls a GPU and breaks "
                "compiled graphs. Keep them as tensors, and profile again.",
                f"{sum(layer.calls for layer in syncs):g} times a step, in {_names(syncs)}",
                share_of(syncs) if on_cpu else profile.phases.forward / profile.phases.total,
            )

    def _of_whole(self, profile: Profile) -> Iterator[Finding]:
        here, limit, memory = self.situation, profile.roofline.step, profile.memory
        compiled = any(layer.block for layer in profile.layers if layer.parent is None)
        if limit.bound == "overhead" and limit.share > 0.1 and not compiled:
            useful = max(limit.compute_share, limit.memory_share)
            model_share = 1 - (profile.phases.data + profile.phases.transfer) / profile.phases.total
            yield self._finding(
                "overhead-bound",
                "The operators are so small that calling them costs more than their arithmetic. "
                "Run the model as one graph, or on larger batches.",
                f"calls alone take about {limit.share:.0%} of the step; arithmetic needs "
                f"{limit.compute_share:.0%}",
                max(0.0, model_share - useful),
                *(["engine=onnxruntime"] if here.mode == "infer" else []),
                *(["cuda_graph=on"] if (here.mode, here.device) == ("train", "cuda") else []),
                "compile=reduce-overhead" if here.device == "cuda" else "compile=on",
            )
        if self.graph_breaks:
            yield self._finding(
                "graph-breaks",
                "torch.compile falls back to Python between pieces of the model, and can't fuse "
                "across them. Remove the causes, and profile again.",
                "; ".join(self.graph_breaks[:3]),
                profile.phases.forward / profile.phases.total,
            )
        if memory.activations > max(0.5 * memory.peak, 32 * _MIB):
            yield self._finding(
                "activation-memory",
                "Activations are most of the memory, so they are what limits the batch size. "
                "Half precision, smaller batches or activation checkpointing would cut them.",
                f"{text.memory(memory.activations)} of the peak of {text.memory(memory.peak)}",
                None,
                "amp=bf16",
                f"batch_size={max(1, here.batch_size // 2)}",
            )


def _ranked(findings: Iterator[Finding] | list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: -(finding.max_gain or 0))


def _names(layers: Sequence[Layer]) -> str:
    return first_few([text.layer_name(layer.path) for layer in layers])
