"""The whole procedure, stopping rules included, against known truths."""

import itertools
import math
import random

import numpy as np
import pytest
from fake_bench import FakeBench
from scipy import stats as scipy_stats

from hotlap.runners.stepper import Steps
from hotlap.stats.latency import percentile
from hotlap.stats.speedup import Speedup, estimate
from hotlap.trials.entry import Entry
from hotlap.trials.race import Race, Replicate, Rule, run_pairs

TRIES = 600


def measure(truth, seed, pairs, noise=None, **options):
    bench = FakeBench(lambda recipe: 0.05 / (truth if recipe else 1), seed, noise, **options)
    variant = Entry("variant", {"threads": 1})
    race = Race(bench, bench.baseline, [variant], random.Random(seed))
    run_pairs(race, pairs)
    return race.speedup(variant)


def assert_calibrated(truth, results):
    coverage = np.mean([result.low <= truth <= result.high for result in results])
    assert 0.925 <= coverage <= 0.985
    if truth == 1:
        assert np.mean([result.verdict() == "faster" for result in results]) <= 0.02


@pytest.mark.parametrize("pairs", [1, 3, 5])
@pytest.mark.parametrize("truth", [1.0, 1.3])
def test_intervals_cover_the_truth_with_a_fake_clock(truth, pairs):
    assert_calibrated(truth, [measure(truth, seed, pairs) for seed in range(TRIES)])


@pytest.mark.parametrize("pairs", [1, 5])
@pytest.mark.parametrize("truth", [1.0, 1.3])
def test_intervals_cover_the_truth_under_real_noise(real_data, truth, pairs):
    times = np.load(real_data / "noisy-step-times.npy")
    blocks = (times.reshape(-1, 4).mean(1) / np.median(times)).tolist()

    def replay(seed):
        start = random.Random(-seed - 1).randrange(len(blocks))
        return itertools.cycle(blocks[start:] + blocks[:start])

    assert_calibrated(truth, [measure(truth, s, pairs, replay(s)) for s in range(TRIES)])


def test_five_pairs_stay_honest_when_processes_differ_more_than_assumed():
    results = [measure(1.0, seed, 5, offset=0.08) for seed in range(TRIES)]
    assert np.mean([result.low <= 1 <= result.high for result in results]) >= 0.925


def test_a_machine_that_slows_down_steadily_favours_nobody():
    results = [measure(1.0, s, 1, (1.02**i for i in itertools.count())) for s in range(200)]
    assert np.mean([result.value for result in results]) == pytest.approx(1, abs=0.006)


def test_a_gain_of_ten_percent_is_found():
    assert np.mean([measure(1.1, seed, 5).verdict() == "faster" for seed in range(200)]) >= 0.9


def test_five_pairs_give_students_interval_of_their_means():
    means = [0.10, 0.16, 0.07, 0.13, 0.2]
    result = estimate([[mean - 0.001, mean + 0.001] for mean in means])
    expected = np.exp(scipy_stats.ttest_1samp(means, 0).confidence_interval())
    assert (result.low, result.high) == pytest.approx(tuple(expected))
    assert result.value == pytest.approx(math.exp(0.132))


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (1.021, 1.5, "faster"),
        (1.01, 1.5, "unresolved"),
        (0.5, 0.979, "slower"),
        (0.5, 0.99, "unresolved"),
        (0.985, 1.015, "same"),
    ],
)
def test_verdicts_need_the_whole_interval(low, high, verdict):
    assert Speedup((low + high) / 2, low, high).verdict() == verdict


def test_percentiles_only_where_the_sample_supports_them():
    assert [percentile(range(1, 101), p) for p in (50, 90, 99)] == [50, 90, None]
    assert percentile(range(1, 1001), 99) == 990
    assert percentile([1, 2, 3], 50) is None


@pytest.mark.parametrize(("room", "in_turns"), [(2, True), (1, False)])
def test_variants_that_run_out_of_memory_beside_others_are_tried_again_alone(room, in_turns):
    bench = FakeBench(lambda recipe: 0.1 / recipe.get("threads", 1), seed=0, room=room)
    entries = [Entry(str(n), {"threads": n}) for n in (2, 3, 4)]
    race = Race(bench, bench.baseline, entries, random.Random(0))
    run_pairs(race, 5)
    values = [race.speedup(entry).value for entry in entries]
    assert values == pytest.approx([2, 3, 4], rel=0.1)
    assert {replicate.in_turns for replicate in race.replicates} == {in_turns}


def test_single_steps_on_inputs_of_uneven_size_are_compared_by_size():
    baseline, variant = Entry("baseline", {}), Entry("variant", {"threads": 1})

    def blocks(seconds_for_a_value, sizes, steps=1):
        times = [size * seconds_for_a_value for size in sizes]
        return [Steps(t, 4, n, each=[t] * steps) for t, n in zip(times, sizes, strict=True)]

    ours = blocks(0.005, [90, 20, 70])
    single = Replicate({baseline: blocks(0.01, [30, 80, 10]), variant: ours})
    assert np.exp(single.log_ratios(variant, baseline)) == pytest.approx([2, 2, 2])
    assert single.per_sample(baseline) == pytest.approx([0.01 * 50 / 4] * 3)
    averaged = Replicate({baseline: blocks(0.01, [30, 80, 10], steps=5), variant: ours})
    assert averaged.per_sample(baseline) == pytest.approx([0.075, 0.2, 0.025])


def test_a_hopeless_variant_is_dropped_after_three_rounds():
    bench = FakeBench(lambda recipe: 1.25 if recipe else 0.05, seed=0)
    slow = Entry("slow", {"threads": 1})
    race = Race(bench, bench.baseline, [slow], random.Random(0))
    race.replicate(Rule())
    assert len(race.replicates[0].blocks[slow]) == 3
    assert race.speedup(slow).verdict() == "slower"
