"""Starting a runner in a worker, and describing it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hotlap.data.fetching.trying import savings_of
from hotlap.data.images import ImageDataset
from hotlap.data.loaders.moves import advice_for
from hotlap.errors import BadInput, HotlapError, one_line
from hotlap.generation.facts import Generating
from hotlap.knobs.situation import Situation
from hotlap.machine.environment import describe_environment
from hotlap.results.schema import Environment, Job
from hotlap.runners.stepper import Stepper
from hotlap.workload import Origin

_SHAPE_WORDS = re.compile(
    r"shape|size|dim|channel|expected|\b[2-5]D\b|height|unpack", re.IGNORECASE
)


@dataclass(frozen=True)
class Description:
    job: Job
    environment: Environment
    situation: Situation


def describe(
    runner: Stepper, batch_size: int, seed: int, decodings: Sequence[Generating] = ()
) -> Description:
    origin = runner.origin
    job = Job(
        target=origin.target,
        mode=runner.mode,
        data=origin.data,
        generated_data=origin.generated_data,
        batch_size=batch_size,
        parameters=sum(parameter.numel() for parameter in runner.model.parameters()),
        seed=seed,
        script=runner.situation.is_script,
        arguments=list(origin.arguments),
        generates=runner.generates,
    )
    situation = replace(
        runner.situation, batch_size=batch_size, advice_for_workers=advice_for(runner.given_data())
    )
    if decodings and runner.mode == "infer":
        situation = replace(situation, generating=decodings[0])
    if isinstance(images := getattr(runner.data, "dataset", None), ImageDataset):
        situation = replace(situation, decoding_seconds=images.decoding_seconds())
    elif not runner.settings.context.is_real:
        situation = replace(situation, savings=savings_of(runner.given_data()))
    return Description(job, describe_environment(runner.device), situation)


@contextmanager
def blaming_shape_option(origin: Origin) -> Iterator[None]:
    """Around the first steps: where an option chose the input's shape, a mismatch is bad input."""
    try:
        yield
    except HotlapError:
        raise
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        option = origin.shape_option
        if option and _SHAPE_WORDS.search(str(error)) and "memory" not in str(error):
            raise BadInput(f"the model can't take input of {option}: {one_line(error)}") from None
        raise
