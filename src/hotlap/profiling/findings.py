"""What a profile means: the knobs' opportunities and some advice, the most promising first."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hotlap.errors import first_few
from hotlap.knobs import registry
from hotlap.knobs.loader.read_ahead import one_at_a_time
from hotlap.knobs.opportunities import (
    Bottleneck,
    Opportunity,
    gain_of,
    updating_weights,
    waiting_for_data,
)
from hotlap.knobs.reuse.frozen import prevented
from hotlap.knobs.situation import Situation
from hotlap.profiling.generation_findings import NOT_OF_GENERATION, generation_advice
from hotlap.profiling.line_findings import slow_lines
from hotlap.profiling.recorder import CONVERSIONS
from hotlap.recipe import Value, label
from hotlap.report import text
from hotlap.results.profile import Finding, Layer
from hotlap.results.schema import Profile
from hotlap.stats.speedup import BAND

# Calls that make the host wait for the device.
_SYNCING = {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", *CONVERSIONS}
_MIB = 2**20
_MOST_FIXES = 3
_HEAVY_PHASE = 0.15

Recipe = Mapping[str, Value]


@dataclass(frozen=True)
class Advisor:
    """`target` is the target and its options, as they would be typed, and `base` its recipe."""

    target: str
    base: Recipe
    situation: Situation
    graph_breaks: Sequence[str] = ()
    subnormal_paths: Sequence[str] = ()

    def of_recording(self) -> list[Finding]:
        """Those that need no layer pass, which is all that `tune` has."""
        by_code = {each.code: each for each in (*self._of_phases(), *self._of_knobs())}
        if found := prevented(self.situation):
            by_code[found.code] = self._finding(found, 0.85)
        if self.situation.recording.batching:  # where no knob can do it
            single, part = one_at_a_time(self.situation)
            by_code.setdefault(single.code, self._finding(single, part))
        return _ranked([*by_code.values(), *self._of_noise()])

    def of_profile(self, profile: Profile) -> list[Finding]:
        found = [*self.of_recording(), *self._of_layers(profile), *self._of_whole(profile)]
        if profile.generation:
            found = [each for each in found if each.code not in NOT_OF_GENERATION]
            found += [self._finding(*each) for each in generation_advice(profile.generation)]
        return _ranked(found)

    def _of_knobs(self) -> Iterator[Finding]:
        here = registry.under(self.base, self.situation)
        knobs = (knob for knob in registry.all_knobs().values() if knob.name not in self.base)
        by_knob = [registry.opportunities(knob, here) for knob in knobs]

        def adds_enough(found: Opportunity) -> bool:
            """Over any part of its settings, whose gain is another finding's."""
            others = (each for some in by_knob for each in some if each is not found)
            parts = [e.gain for e in others if e.settings.items() <= found.settings.items()]
            return found.gain > (1 + BAND) * max([1.0, *parts]) and self._can_run(found.settings)

        by_code: dict[str, list[Opportunity]] = {}
        for some in by_knob:
            for each in sorted(filter(adds_enough, some), key=lambda each: -each.gain):
                listed = by_code.setdefault(each.bottleneck.code, []) if each.bottleneck else []
                if not any(other in some for other in listed):  # one value of each knob
                    listed.append(each)
        for found in by_code.values():
            top, *others = sorted(found, key=lambda each: -each.gain)[:_MOST_FIXES]
            assert top.bottleneck
            finding = self._finding(top.bottleneck, 1.0, *(e.settings for e in (top, *others)))
            finding.gain, finding.recipe = top.gain, label(top.settings)
            finding.max_gain = max(finding.max_gain or 1.0, top.gain)
            finding.message += self._caution(top, others)
            yield finding

    def _caution(self, top: Opportunity, others: list[Opportunity]) -> str:
        def is_approximate(found: Opportunity) -> bool:
            return "approximate" in registry.risks(found.settings, {}, self.situation.mode)

        if not is_approximate(top):
            return ""
        exact = [f"; {label(e.settings)} keeps them" for e in others if not is_approximate(e)]
        return f" The recipe {label(top.settings)} can change the results{''.join(exact[:1])}."

    def _of_phases(self) -> Iterator[Finding]:
        """A loader or an optimizer that no knob can reach is still the user's to speed up."""
        found = [waiting_for_data(self.situation)]
        if not (self.situation.is_fused or self.base.get("fused_optimizer") == "on"):
            found.append(updating_weights(self.situation))
        return (self._finding(each, 0.5) for each in found if each.share > _HEAVY_PHASE)

    def _can_run(self, settings: Recipe) -> bool:
        recipe = {**self.base, **settings}
        is_inert = settings.keys() & registry.inert(recipe)
        return not (is_inert or registry.why_unavailable(recipe, self.situation))

    def _finding(self, found: Bottleneck, part: float | None, *fixes: Recipe) -> Finding:
        """`part` is how much of its time a fix may remove; None where time is not at stake."""
        fixes = tuple(filter(self._can_run, fixes))
        target, dashes, own = self.target.partition(" -- ")
        words = ["compare" if fixes else "profile", target, *map(label, fixes)]
        return Finding(
            code=found.code,
            message=found.message,
            evidence=found.evidence,
            share=None if part is None else found.share,
            max_gain=None if part is None else gain_of(found.share),
            gain=None if part is None else gain_of(part * found.share),
            command=f"hotlap {' '.join(words)}{dashes}{own}",
            knobs=[name for fix in fixes for name in fix],
        )

    def _of_noise(self) -> Iterator[Finding]:
        if (step := self.situation.recording.step) and step.noise > 0.15:
            found = Bottleneck(
                "noisy-machine",
                "Step times vary a lot. Trust shares more than times, and use compare for any "
                "claim of speed; this command shows how well it resolves here.",
                f"the middle half of the blocks of steps spans {step.noise:.0%} of the median",
                0.0,
            )
            yield self._finding(found, None, {})

    def _of_layers(self, profile: Profile) -> Iterator[Finding]:
        layers, seconds = profile.layers, profile.attributed_seconds

        def share_of(some: Sequence[Layer]) -> float:
            return sum(layer.own_seconds for layer in some) / seconds

        hottest = max(layers, key=lambda layer: layer.own_seconds)
        if share_of([hottest]) > 0.25 and len(profile.calls) > 2:
            bound = f", bound by {hottest.limit.bound}" if hottest.limit else ""
            found = Bottleneck(
                "hot-layer",
                f"One layer dominates: {text.layer_name(hottest.path)} ({hottest.type}). "
                "Make it smaller, or give it a better kernel.",
                f"its own time is {text.duration(hottest.own_seconds)}, "
                f"{share_of([hottest]):.0%} of the step{bound}",
                share_of([hottest]),
            )
            yield self._finding(found, 0.1, {"compile": "on"})
        if slowed := [layer for layer in layers if layer.path in self.subnormal_paths]:
            found = Bottleneck(
                "subnormals",
                "Some layers multiply subnormal numbers (below 1e-38), which many CPUs do slowly. "
                "Zero them, or call torch.set_flush_denormal(True) first thing, and profile again.",
                f"over 1% of the values that go into {_names(slowed)}",
                share_of(slowed),
            )
            yield self._finding(found, 0.8)
        if syncs := [layer for layer in layers if layer.functional and layer.type in _SYNCING]:
            on_cpu = self.situation.device == "cpu"
            found = Bottleneck(
                "host-sync",
                "The forward pass reads tensor values into Python, which stalls a GPU and breaks "
                "compiled graphs. Keep them as tensors, and profile again.",
                f"{text.times(sum(layer.calls for layer in syncs))} a step, in {_names(syncs)}",
                share_of(syncs) if on_cpu else profile.phases.forward / profile.phases.total,
            )
            yield self._finding(found, 1.0 if on_cpu else 0.2)

    def _of_whole(self, profile: Profile) -> Iterator[Finding]:
        yield from (self._finding(each, 0.5) for each in slow_lines(profile))
        if self.graph_breaks:
            found = Bottleneck(
                "graph-breaks",
                "torch.compile falls back to Python between pieces of the model, and can't fuse "
                "across them. Remove the causes, and profile again.",
                "; ".join(self.graph_breaks[:3]),
                profile.phases.forward / profile.phases.total,
            )
            yield self._finding(found, 0.2)
        memory = profile.memory
        if memory.activations > max(0.5 * memory.peak, 32 * _MIB):
            found = Bottleneck(
                "activation-memory",
                "Activations are most of the memory, so they are what limits the batch size. "
                "Half precision, smaller batches or activation checkpointing would cut them.",
                f"{text.memory(memory.activations)} of the peak of {text.memory(memory.peak)}",
                0.0,
            )
            halved = {"batch_size": max(1, self.situation.batch_size // 2)}
            yield self._finding(found, None, {"amp": "bf16"}, halved)


def _ranked(findings: Iterable[Finding]) -> list[Finding]:
    shown = (each for each in findings if each.gain is None or each.gain > 1 + BAND)
    return sorted(shown, key=lambda finding: -(finding.gain or 0))


def _names(layers: Sequence[Layer]) -> str:
    return first_few([text.layer_name(layer.path) for layer in layers])
