"""Recording the baseline's generations, and holding a variant to their texts."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.errors import HotlapError, Rejected, one_line
from hotlap.generation import hooks, judging
from hotlap.generation.facts import prompt_of, sequences_of
from hotlap.generation.forcing import Forced, force
from hotlap.generation.hooks import Decoding, Generation
from hotlap.generation.wording import reader_for
from hotlap.machine import devices
from hotlap.machine.flags import seeded
from hotlap.pytorch.calls import autocast_dtype
from hotlap.pytorch.closeness import LOOSE_OUTPUT_BOUND, worst_gap
from hotlap.pytorch.tensors import map_tensors, named_items, tensors_in
from hotlap.report.text import plural
from hotlap.results.schema import ChangedText
from hotlap.runners.stepper import Stepper
from hotlap.scripts.held_loop import HeldLoop, holding

MOST_GENERATIONS = 12
_MOST_SHOWN = 5
_GREEDY: dict[str, Any] = {"do_sample": False, "num_return_sequences": 1}
# For scores that `generate` returns beside the tokens.
_SCORE_BOUND, _ROUNDINGS = 1e-3, 8


@dataclass
class Made:
    """What a generation gave, and each of its decodings."""

    output: Any
    results: list[Any]
    samples: bool

    @property
    def sequences(self) -> torch.Tensor:
        return sequences_of(self.output)


@dataclass
class RecordedGeneration:
    # The model's class, and its place among the job's generators of that class.
    model: tuple[str, int]
    args: Any
    # None if they can't be copied.
    kwargs: dict[str, Any] | None
    autocast: torch.dtype | None
    seed: int
    made: Made


@contextmanager
def recording(runner: Stepper, found: list[RecordedGeneration]) -> Iterator[None]:
    def observe(generation: Generation, run: Callable[[], Any]) -> Any:
        model = generation.model
        name = next((name for name, each in _generators(runner).items() if each is model), None)
        if name is None or len(found) == MOST_GENERATIONS:
            return run()
        args, kwargs = _copied_arguments(generation)
        kind = devices.device_of(model).type
        autocast = autocast_dtype(kind)
        output, made = _making(model, run, len(found))
        found.append(RecordedGeneration(name, args, kwargs, autocast, len(found), made))
        return output

    with hooks.observing(observe):
        yield


class TextCheck:
    """`changed` has some of the texts that differed, also after it has raised Rejected."""

    def __init__(self, runner: Stepper) -> None:
        self._models = _generators(runner)
        self.changed: list[ChangedText] = []
        self._texts = self._differing = 0

    def exact(self, recorded: Sequence[RecordedGeneration]) -> str:
        sampled: list[Forced] = []
        for each in recorded:
            if (made := self._differing_from(each, 0.0)) is None:
                continue
            if made.samples or each.made.samples:
                forced = self._force(each, made)  # Whisper samples only some stretches
                sampled += [one for one in forced if one.samples]
                greedy = [one for one in forced if not (one.samples or one.has_beams)]
                judging.require_near_ties([*greedy, *self._force_greedy(each)], [])
            else:
                judging.require_near_ties(self._force(each, made), self._force(each, each.made))
        if sampled:
            count = judging.require_same_distribution(sampled)
            return (
                f"{count:,} sampled tokens fit the baseline's distribution, though the texts are "
                "others; without sampling it picks the baseline's tokens"
            )
        ties = f", but for {self._differing} that parted at a near tie" if self._differing else ""
        return f"the same tokens in {plural(self._texts, 'text')}{ties}"

    def approximate(self, recorded: Sequence[RecordedGeneration], tolerance: float) -> str:
        made = [self._differing_from(each, LOOSE_OUTPUT_BOUND) for each in recorded]
        if not self._differing:
            return f"the same tokens in {plural(self._texts, 'text')}"
        ours: list[Forced] = []
        theirs: list[Forced] = []
        for each, other in zip(recorded, made, strict=True):
            if each.made.samples or (other and other.samples):
                ours += self._force_greedy(each)
            else:
                theirs += (own := self._force(each, each.made))
                ours += self._force(each, other) if other else own
        changed = f"{self._differing} of {plural(self._texts, 'text')} changed"
        try:
            return f"{changed}; {judging.hold_to_perplexity(ours, theirs, tolerance)}"
        except Rejected as error:
            raise Rejected(f"{changed}; {error}") from None

    def _differing_from(self, recorded: RecordedGeneration, score_bound: float) -> Made | None:
        made, expected = self._make(recorded), recorded.made
        ours, theirs = made.sequences, expected.sequences
        if len(ours) != len(theirs) or type(made.output) is not type(expected.output):
            raise Rejected("generate returns something else than the baseline's does")
        self._texts += len(theirs)
        if torch.equal(ours, theirs):
            rounding = _ROUNDINGS * torch.finfo(self._model_of(recorded).dtype).eps
            _require_scores(made.output, expected.output, max(score_bound, _SCORE_BOUND, rounding))
            return None
        decoded = ([sequences_of(r).tolist() for r in each.results] for each in (made, expected))
        if made.results and operator.eq(*decoded):
            raise Rejected("generate returns other tokens than the ones that were decoded")
        rows = [row for row in range(len(ours)) if not _is_same_text(ours[row], theirs[row])]
        rows = rows or [0]  # what looked like padding was a token
        self._differing += len(rows)
        if not made.samples:
            self._show(recorded, ours, rows[: _MOST_SHOWN - len(self.changed)])
        return made

    def _show(self, recorded: RecordedGeneration, ours: torch.Tensor, rows: list[int]) -> None:
        model = self._model_of(recorded)
        prompts = prompt_of(Generation(model, recorded.args, recorded.kwargs or {}))
        if prompts is None or prompts.is_floating_point():
            prompts = ours[:, :0]
        start = 0 if model.config.is_encoder_decoder else prompts.shape[1]
        read = reader_for(model) if rows else str
        for row in rows:
            texts = (each[row, start:] for each in (recorded.made.sequences, ours))
            prompt = prompts[row * len(prompts) // len(ours)]
            self.changed.append(ChangedText(read(prompt), *map(read, texts)))

    def _make(self, recorded: RecordedGeneration) -> Made:
        with self._replaying(recorded) as call:
            model: Any = call.model
            run = partial(model.generate, *call.args, **call.kwargs)
            return _making(model, run, recorded.seed)[1]

    def _force(self, recorded: RecordedGeneration, made: Made) -> list[Forced]:
        with self._replaying(recorded) as generation:
            try:
                return force(generation, made.results)
            except HotlapError:
                raise
            except Exception as error:
                why = f"a text differs, and the model can't be asked about it: {one_line(error)}"
                raise Rejected(why) from None

    def _force_greedy(self, recorded: RecordedGeneration) -> list[Forced]:
        # Whisper goes by its temperature alone.
        is_whisper = self._model_of(recorded).config.model_type == "whisper"
        options = _GREEDY | ({"temperature": 0.0} if is_whisper else {})
        greedy = replace(recorded, kwargs=(recorded.kwargs or {}) | options)
        return self._force(greedy, self._make(greedy))

    def _model_of(self, recorded: RecordedGeneration) -> Any:
        if (model := self._models.get(recorded.model)) is None:
            raise Rejected(f"it never generates with {recorded.model[0]}, as the baseline does")
        return model

    @contextmanager
    def _replaying(self, recorded: RecordedGeneration) -> Iterator[Generation]:
        if recorded.kwargs is None:
            raise Rejected("its texts can't be checked, as an argument of generate can't be copied")
        model = self._model_of(recorded)
        kind, dtype = devices.device_of(model).type, recorded.autocast
        with torch.no_grad(), torch.autocast(kind, dtype) if dtype else nullcontext():
            yield Generation(model, *_copied((recorded.args, recorded.kwargs)))


def first_generation(
    runner: Stepper, recorded: Sequence[RecordedGeneration]
) -> tuple[nn.Module, Call]:
    """The job's one generator, and how it was first called."""
    if len({each.model for each in recorded}) > 1:
        raise HotlapError("the step generates with several models")
    if (kwargs := recorded[0].kwargs) is None:
        raise HotlapError("an argument of generate can't be copied")
    return _generators(runner)[recorded[0].model], Call(recorded[0].args, kwargs)


def _generators(runner: Stepper) -> dict[tuple[str, int], nn.Module]:
    model = holding(dict(runner.finder.roots)) if isinstance(runner, HeldLoop) else runner.model
    found: dict[tuple[str, int], nn.Module] = {}
    for each in hooks.generators_in(model).values():
        kind = type(each).__name__
        found[kind, sum(name == kind for name, _ in found)] = each
    return found


def _making(model: nn.Module, run: Callable[[], Any], seed: int) -> tuple[Any, Made]:
    made = Made(None, [], samples=False)

    def decode(decoding: Decoding, rest: Callable[[Decoding], Any]) -> Any:
        result = rest(decoding)
        made.results.append(_copied(_without_cache(result)))
        made.samples |= bool(decoding.config.do_sample)
        return result

    with seeded(seed), hooks.all_decoding_by(model, decode):
        output = run()
    made.output = _copied(_without_cache(output))
    return output, made


def _copied_arguments(generation: Generation) -> tuple[Any, dict[str, Any] | None]:
    """Without the streamer, and without criteria that wait for another thread to cancel."""
    kwargs = {name: value for name, value in generation.kwargs.items() if name != "streamer"}
    if criteria := kwargs.get("stopping_criteria"):
        kwargs["stopping_criteria"] = type(criteria)(filter(_can_be_stored, criteria))
    if not _can_be_stored((generation.args, kwargs)):
        return (), None
    return _copied(generation.args), _copied(kwargs)


def _can_be_stored(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _copied(tree: Any) -> Any:
    with torch.inference_mode(False):
        return copy.deepcopy(map_tensors(lambda tensor: tensor.detach().clone(), tree))


def _without_cache(output: Any) -> Any:
    if (fields := named_items(output)) is None:
        return output
    return type(output)(**{k: v for k, v in fields.items() if any(True for _ in tensors_in(v))})


def _is_same_text(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Another text in the batch may have made one of them longer, by padding."""
    short, long = sorted((ours, theirs), key=len)
    rest = long[len(short) :]
    return torch.equal(short, long[: len(short)]) and bool((rest == long[-1]).all())


def _require_scores(ours: Any, theirs: Any, allowed: float) -> None:
    found, expected = list(tensors_in(ours)), list(tensors_in(theirs))
    if (gap := worst_gap(found, expected)).error > allowed:
        raise Rejected(f"beside the same tokens, {gap.described(allowed)}")
