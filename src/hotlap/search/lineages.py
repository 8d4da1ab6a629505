"""Searching with an engine and without one.

An engine leaves PyTorch's own settings nothing to act on, and none of them alone would beat it. So
where an engine wins first, they get a climb of their own, and the two winners meet.
"""

from collections.abc import Callable

from hotlap.knobs import registry
from hotlap.recipe import label
from hotlap.results.schema import Tuning
from hotlap.search.climb import Champion, Climb
from hotlap.search.costs import Costs
from hotlap.search.ideas import Idea
from hotlap.trials.session import Session

# On a CPU, compiling and all of PyTorch's settings together seldom gain as much.
_OUT_OF_REACH = 3.0


def search(
    session: Session[Tuning],
    costs: Costs,
    ideas: list[Idea],
    deadline_for: Callable[[Champion], float],
) -> list[Champion]:
    """The baseline, and each recipe that was the best for a while. Notes what wasn't tried."""
    base, situation = session.bench.baseline.recipe, costs.situation
    first = Climb(session, costs, ideas, deadline_for)
    first.run()
    climbs, passed_over = [first], {}
    in_torch = [idea for idea in ideas if not registry.runs_in_engine(idea.settings)]
    in_engine = [registry.runs_in_engine(champion.entry.recipe) for champion in first.champions]
    if in_engine[:2] == [False, True] and not situation.is_onnx_file:
        lead = first.best.over_baseline
        if situation.device == "cpu" and lead and lead.value > _OUT_OF_REACH:
            reason = f"an engine is {lead.value:.1f}× faster, which PyTorch seldom nears on a CPU"
            passed_over = {idea: reason for idea in in_torch if _needs_torch(idea)}
        else:
            climbs.append(_climb_in_torch(session, costs, in_torch, first, deadline_for))
    elif not any(in_engine):
        refinements = (idea for idea in ideas if idea not in in_torch and not idea.is_backend)
        passed_over = dict.fromkeys(refinements, "it is for an engine, and none was faster")
    # Prefetching is possible only if workers were taken up on the way.
    loader = {name: value for name, value in first.best.entry.recipe.items() if name == "workers"}
    for idea in ideas:
        if not any(climb.has_tried(idea) for climb in climbs):
            unavailable = registry.why_unavailable({**loader, **base, **idea.settings}, situation)
            reason = unavailable or passed_over.get(idea, "no time was left in the budget")
            session.record.untried.setdefault(label(idea.settings), reason)
    return first.champions


def _climb_in_torch(
    session: Session[Tuning],
    costs: Costs,
    ideas: list[Idea],
    first: Climb,
    deadline_for: Callable[[Champion], float],
) -> Climb:
    bench, leader = session.bench, first.best
    bench.close(leader.entry)
    meeting = costs.replicate([leader.entry, bench.baseline])
    second = Climb(
        session, costs, ideas, lambda _: deadline_for(leader) - meeting, "Best without an engine"
    )
    second.run()
    ours, theirs = second.best.over_baseline, leader.over_baseline
    if ours and theirs and ours.high > theirs.low:
        first.challenge(second.best)
    for champion in second.champions[1:]:
        bench.close(champion.entry)
    return second


def _needs_torch(idea: Idea) -> bool:
    return any(
        knob.is_backend or knob.tunes_kernels or knob.is_wasted_on_engines
        for knob in registry.switched_on(idea.settings)
    )
