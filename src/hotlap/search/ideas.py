"""What is worth trying, most promising first."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from hotlap.knobs import registry
from hotlap.knobs.situation import Situation
from hotlap.recipe import Value
from hotlap.results.profile import Finding
from hotlap.stats.speedup import Speedup

# About what any try costs, so that the free ones are still ordered by their gain.
_TRY_SECONDS = 3.0


@dataclass(frozen=True)
class Limits:
    skip: Collection[str] = ()
    allow: Collection[str] = ()
    exact: bool = False


class Stage(IntEnum):
    """The order of the search."""

    # It gains the most, and would make many a setting that came before it pointless.
    ENGINE = 0
    SETTING = 1
    # Compiling or quantizing is slow, and each later setting would have to repeat it.
    CONVERSION = 2


@dataclass(eq=False)
class Idea:
    settings: dict[str, Value]
    promise: float = 0.0
    stage: Stage = Stage.SETTING
    expected_gain: float = 1.0
    # For a combination: what each of its parts gained alone.
    evidence: dict[str, Speedup] = field(default_factory=dict)

    @property
    def is_backend(self) -> bool:
        return self.stage is not Stage.SETTING


def gather_ideas(
    base: Mapping[str, Value],
    situation: Situation,
    limits: Limits,
    findings: Sequence[Finding] = (),
) -> tuple[list[Idea], dict[str, str]]:
    """The ideas, and for each knob that has none the reason."""
    situation = registry.under(base, situation)
    ideas, untried = [], {}
    for name, knob in registry.all_knobs().items():
        if situation.mode not in knob.modes or name == "device":
            continue
        reasons = []
        candidates = knob.candidates(situation)
        for value, gain, along in candidates:
            along = {key: other for key, other in along.items() if base.get(key) != other}
            settings = {**along, name: value}
            problems = (_excluded(key, settings, base, situation, limits) for key in settings)
            if reason := next(filter(None, reversed(list(problems))), None):
                reasons.append(reason)
            else:
                # What was measured on this workload outranks what is usual.
                gain = max(
                    [gain, *(f.max_gain for f in findings if name in f.knobs and f.max_gain)]
                )
                knobs = [] if knob.refines_engine else registry.switched_on(settings)
                seconds = _TRY_SECONDS + sum(k.preparation_seconds(situation) for k in knobs)
                converts = any(k.is_backend for k in knobs)
                stage = Stage.CONVERSION if converts else Stage.SETTING
                stage = Stage.ENGINE if knob.is_foreign else stage
                ideas.append(Idea(settings, (gain - 1) / seconds, stage, gain))
        if len(reasons) == len(candidates):
            untried[name] = reasons[0] if reasons else knob.why_no_candidates
    return sorted(ideas, key=lambda idea: (idea.stage, -idea.promise)), untried


def _excluded(
    name: str,
    settings: Mapping[str, Value],
    base: Mapping[str, Value],
    situation: Situation,
    limits: Limits,
) -> str | None:
    knob = registry.find_knob(name)
    risk = knob.risk(settings[name], situation.mode)
    if knob.name in limits.skip:
        return "left out by --skip"
    if knob.name in base:
        return "fixed by the baseline's recipe"
    # A bigger inference batch is exact, but it answers another question than the one asked.
    if (risk == "model-changing" or knob.name == "batch_size") and knob.name not in limits.allow:
        return f"changes the job itself; --allow {knob.name} lets tune try it"
    if risk == "approximate" and limits.exact:
        return "left out by --exact"
    # Prefetching becomes possible if workers are taken up on the way.
    with_workers = {"workers": 1} if knob.name == "prefetch" and situation.has_loader else {}
    return registry.why_unavailable({**with_workers, **base, **settings}, situation)
