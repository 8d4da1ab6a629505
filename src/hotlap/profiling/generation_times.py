"""Where a generation's time goes: before its first token, in the later ones, and between them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from hotlap.generation.loops import GROWN
from hotlap.profiling.generation_log import GenerationLog, LoggedCall, LoggedStep
from hotlap.profiling.sites import Site
from hotlap.results.profile import GenerationProfile, Peaks
from hotlap.runners.runner import Runner
from hotlap.runners.stepper import Stepper, Steps

_PARTS = ("encoder", "prefill", "decode", "engine")


def may_hide_a_loop(runner: Stepper) -> bool:
    return isinstance(runner, Runner) and runner.mode == "infer" and bool(runner.workload.step)


def survey(runner: Stepper, sites: Sequence[Site], advance: Callable[[], Steps]) -> GenerationLog:
    """Take one step with every module watched. A workload's own loop is found only so."""
    log = GenerationLog(runner, sites, surveys=True)
    with log.logging():
        steps = advance()
    rounds = _rounds(log.steps[-1].calls)
    if len(rounds) > 1 and rounds[0].link and not steps.new_tokens:
        runner.note_own_loop(rounds[0].link.rows * len(rounds) / steps.samples, len(rounds))
    return log


class GenerationTimes:
    def __init__(self, runner: Stepper, sites: Sequence[Site], surveyed: GenerationLog) -> None:
        called = {call.site for step in surveyed.steps for call in step.calls}
        self._runner, self._sites = runner, [site for site in sites if site in called]
        self._cache_bytes, self._log = surveyed.cache_bytes, surveyed
        self._sums: defaultdict[str, float] = defaultdict(float)
        # The models that are called for each token.
        self._looping: set[Site | None] = set()

    def early_calls(self) -> Counter[Site]:
        """Right after the survey: each model's calls that were not for a later token."""
        calls = self._log.steps[-1].calls
        self._looping.update(_looping(calls))
        parts = zip(calls, self._parts(calls), strict=True)
        return Counter(call.site for call, part in parts if call.site and part != "decode")

    def run(self, count: int) -> Steps:
        """Time some steps. They count only if `keep` is called next."""
        self._log = GenerationLog(self._runner, self._sites)
        with self._log.logging():
            return self._runner.advance(count)

    def keep(self, steps: Steps) -> None:
        log, sums = self._log, self._sums
        moments = self._runner.timer.seconds(log.stamps) if log.stamps else []
        for step in log.steps:
            if step.spans or len(_rounds(step.calls)) > 1:
                self._add(step, moments)
        sums["steps"] += len(steps.each)
        sums["seconds"] += steps.seconds
        sums["tokens"] += steps.new_tokens

    def result(self, call_bytes: Mapping[Site, float], peaks: Peaks) -> GenerationProfile:
        """`call_bytes` is what a late call of each model reads and writes."""
        sums = self._sums
        mean = {name: sums[name] / sums["steps"] for name in (*_PARTS, "whole", "recomputed")}
        later, prompts = sums["later rounds"], max(sums["prompts"], 1)
        moved = sum(call_bytes.get(site, 0) for site in self._looping if site) if later else 0
        return GenerationProfile(
            by_hand=not sums["calls of generate"],
            texts=sums["rows"] / prompts,
            prompt_tokens=sums["prompt"] / prompts,
            new_tokens=sums["tokens"] / sums["steps"],
            tokens_per_second=sums["tokens"] / sums["seconds"],
            first_token_seconds=sums["first"] / sums["firsts"] if sums["firsts"] else None,
            later_token_seconds=sums["later"] / later if later else None,
            encoder_seconds=mean["encoder"],
            prefill_seconds=mean["prefill"],
            decode_seconds=mean["decode"],
            engine_seconds=mean["engine"],
            between_seconds=max(0.0, mean["whole"] - sum(mean[name] for name in _PARTS)),
            around_seconds=max(0.0, sums["seconds"] / sums["steps"] - mean["whole"]),
            recomputed_seconds=mean["recomputed"],
            cache_bytes=self._cache_bytes or None,
            decode_bytes=int(moved) or None,
            bandwidth_share=moved * later / sums["decode"] / peaks.bytes_per_second
            if moved
            else None,
        )

    def _add(self, step: LoggedStep, moments: Sequence[float]) -> None:
        sums = self._sums
        spans = step.spans or [(step.calls[0].start, step.calls[-1].end)]
        calls = [c for c in step.calls if any(start <= c.start <= end for start, end in spans)]
        self._looping.update(_looping(calls))
        parts = list(self._parts(calls))
        sums["calls of generate"] += len(step.spans)
        sums["whole"] += sum(moments[end] - moments[start] for start, end in spans)
        if first := next((call.link for call in _rounds(calls) or calls if call.link), None):
            sums["prompts"] += 1
            sums["rows"] += first.rows
            sums["prompt"] += first.length
        sums["later rounds"] += sum(bool(c.link and c.link.kind) for c in _rounds(calls))
        first_token, repeated = spans[0][1], 0.0
        for index, (call, part) in enumerate(zip(calls, parts, strict=True)):
            seconds = moments[call.end] - moments[call.start]
            sums[part] += seconds
            if part == "decode":
                first_token = min(first_token, call.start)
                sums["later"] += seconds
                # The sampling after a call lasts until the next, which the last call lacks.
                sums["later"] += moments[call.start] - moments[calls[index - 1].end]
                if call.link and call.link.kind:
                    repeated = 1 - 1 / call.link.length if call.link.kind == GROWN else 0.0
                sums["recomputed"] += seconds * repeated
        if "engine" not in parts:
            sums["firsts"] += 1
            sums["first"] += moments[first_token] - moments[spans[0][0]]

    def _parts(self, calls: Sequence[LoggedCall]) -> Iterator[str]:
        """Which of _PARTS each call belongs to."""
        rounds = _rounds(calls) or [call for call in calls if call.link][:1]
        part = "encoder"
        for call in calls:
            if call.site is None:
                part = "engine"
            elif rounds and call.site is rounds[0].site:
                part = "decode" if call.link and call.link.kind else "prefill"
            elif call.site not in self._looping:
                part = "encoder"
            yield part


def _rounds(calls: Sequence[LoggedCall]) -> list[LoggedCall]:
    """The calls of the first model that continues its tokens."""
    driver = next((call.site for call in calls if call.link and call.link.kind), None)
    return [call for call in calls if driver and call.site is driver and call.link]


def _looping(calls: Sequence[LoggedCall]) -> Iterator[Site | None]:
    latest: dict[Site | None, int] = {}
    for index, call in enumerate(calls):
        if call.link and call.link.kind and call.site in latest:
            yield from (each.site for each in calls[latest[call.site] : index])
        latest[call.site] = index
