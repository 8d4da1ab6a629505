"""A job past a limit is refused before it starts, and one within them grows in step."""

import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from fake_bench import FakeBench

import hotlap
from hotlap import BadInput, Workload
from hotlap.basics import size_limits
from hotlap.basics.size_limits import Limit
from hotlap.cli import main
from hotlap.results.schema import Measured
from hotlap.trials.entry import Entry
from hotlap.trials.race import run_pairs
from hotlap.trials.session import Session

STEP = '[[step]]\nrun = "{}"\n'
SWEEP = "batch_size=" + ",".join(map(str, range(1, 201)))


def refused(capsys, *words):
    assert main(list(words)) == 2
    assert not list(Path().glob("runs/*"))
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("profile resnet20 --steps 1000001", "1,000,000 profiled steps"),
        ("compare resnet20 threads=1 --pairs 100001", "100,000 pairs"),
        (f"compare resnet20 threads=1 --sweep {SWEEP}", "200 variants"),
    ],
    ids=["steps", "pairs", "variants"],
)
def test_options(capsys, command, limit):
    assert f"limit of {limit}" in refused(capsys, *command.split())


@pytest.mark.parametrize(
    ("command", "size"),
    [
        ("profile resnet20 --recipe big.toml", 10**6),
        ("study big.toml", 10**7),
        ("report result.json", 10**9),
    ],
)
def test_files(capsys, command, size):
    name = command.split()[-1]
    with Path(name).open("wb") as file:
        file.truncate(size + 1)
    said = refused(capsys, *command.split())
    assert name in said and f"limit of {size:,} bytes" in said


@pytest.mark.parametrize(
    ("steps", "limit"),
    [
        (STEP.format("profile") * 1001, "1,000 steps in a study"),
        (STEP.format("profile") + "steps = 1000001", "1,000,000 profiled steps"),
        (STEP.format("compare") + 'variants = "threads=1"\npairs = 100001', "100,000 pairs"),
        (STEP.format("compare") + f'variants = "threads=1"\nsweep = "{SWEEP}"', "200 variants"),
    ],
    ids=["study steps", "steps", "pairs", "variants"],
)
def test_a_study_is_refused_before_its_first_step(capsys, steps, limit):
    Path("mine.toml").write_text(f'target = "resnet20"\n{STEP.format("train")}{steps}')
    assert f"limit of {limit}" in refused(capsys, "study", "mine.toml")


def test_endless_variants_and_sweeps():
    for endless in (
        {"variants": itertools.repeat("threads=1")},
        {"sweep": {"threads": itertools.count(1)}},
    ):
        with pytest.raises(BadInput, match="limit of 200 variants"):
            hotlap.compare("resnet20", progress=False, **endless)


def test_modules_are_counted_here_or_else_in_the_worker(monkeypatch, capsys):
    Path("job.py").write_text(
        "import hotlap, tiny\n"
        "def make():\n"
        "    hotlap.basics.size_limits.MODULES = hotlap.basics.size_limits.Limit(3, 'modules')\n"
        "    return hotlap.Workload(tiny.mlp(), tiny.vectors())"
    )
    assert "limit of 3 modules" in refused(capsys, "profile", "job.py:make")
    monkeypatch.setattr(size_limits, "MODULES", Limit(3, "modules"))
    with pytest.raises(BadInput, match="limit of 3 modules"):
        hotlap.profile(Workload(tiny.mlp(), tiny.vectors()), progress=False)


def test_a_limit_itself_is_allowed_and_each_is_documented():
    page = (Path(__file__).parent.parent / "docs" / "limits.md").read_text()
    for limit in (each for each in vars(size_limits).values() if isinstance(each, Limit)):
        limit.check(limit.most)
        assert f"| {limit.most:,}" in page
    assert Limit(3, "letters").listed("abc") == ["a", "b", "c"]


def test_saving_as_results_arrive_takes_time_in_step_with_the_run():
    def seconds(pairs):
        bench = FakeBench(lambda _: 0.01, seed=0)
        record = SimpleNamespace(job=SimpleNamespace(mode="train"), baseline=Measured(recipe={}))
        saves = []

        def save(record):
            saves.append(len(record.baseline.timings))
            bench.spend(0.1 * saves[-1])

        session = Session(bench, record, 0.0, lambda _: None, save, random.Random(0))
        run_pairs(session.new_race(bench.baseline, [Entry("same", {})], listed=True), pairs)
        return bench.now(), saves

    (usual, saves), (tenfold, _) = seconds(5), seconds(50)
    assert saves == [1, 2, 3, 4, 5]
    assert tenfold < 11 * usual
