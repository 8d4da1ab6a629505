"""What `tune` chooses, on a fake clock."""

import random
from dataclasses import replace

import pytest
import torch
from fake_bench import FakeBench, gaussian_noise

from hotlap.knobs.situation import Situation
from hotlap.machine.environment import describe_environment
from hotlap.results.schema import Job, Measured, Tuning
from hotlap.search.ideas import Limits, gather_ideas
from hotlap.search.tune import tune
from hotlap.trials.entry import Stopped
from hotlap.trials.session import Session

CPU = Situation(
    mode="train", cores=2, threads=2, modules=50, batch_size=8, precisions={"cpu": {"bf16"}}
)
ENVIRONMENT = describe_environment(torch.device("cpu"))


def gains(**factors):
    def seconds(recipe):
        result = 0.1
        for name in recipe:
            result /= factors.get(name, 1.0)
        return result

    return seconds


def search(truth, budget=300, seed=0, noise=0.08, situation=CPU, started=0, **limits):
    bench = FakeBench(
        truth, seed, gaussian_noise(random.Random(-seed - 1), noise), situation=situation
    )
    bench.save = lambda *_: None
    bench.open(bench.baseline)
    bench.spend(started)
    job = Job(
        target="t",
        mode=situation.mode,
        data="",
        generated_data=True,
        batch_size=8,
        parameters=1,
        seed=0,
    )
    record = Tuning(
        started="",
        environment=ENVIRONMENT,
        job=job,
        baseline=Measured(recipe={}),
        tolerance=0.01,
        budget_seconds=budget,
    )
    session = Session(bench, record, 0.0, lambda _: None, lambda _: None, random.Random(seed))
    tune(session, Limits(**limits), None)
    return record, bench


def test_finds_the_combination_and_what_each_part_contributes():
    record, bench = search(gains(channels_last=1.4, fused_optimizer=1.25, amp=0.7, threads=0.6))
    assert record.best.recipe == {"channels_last": "on", "fused_optimizer": "on"}
    assert record.best.speedup.value == pytest.approx(1.75, rel=0.06)
    assert len(record.best.timings) == 5
    contributed = {each.knob: each.speedup.value for each in record.best.contributions}
    assert contributed == pytest.approx({"channels_last": 1.4, "fused_optimizer": 1.25}, rel=0.1)
    assert bench.clock < 250, "it ends early once nothing is left to try"


def test_with_nothing_to_gain_it_returns_the_empty_recipe():
    records = [search(gains(), seed=seed)[0] for seed in range(100)]
    empty = [record for record in records if record.best.recipe == {}]
    assert len(empty) >= 98
    assert all(record.best.speedup is None and record.best.reason for record in empty)


def test_drops_a_setting_that_a_later_one_makes_pointless():
    def truth(recipe):
        return 0.1 / (3.0 if "compile" in recipe else 1.3 if "allocator" in recipe else 1.0)

    record, _ = search(truth, budget=600)
    assert {"allocator": "on"} in [variant.recipe for variant in record.variants]
    assert record.best.recipe == {"compile": "on"}


def test_a_real_gain_is_not_pruned_for_one_noisy_pair():
    def kept(seed):
        record, _ = search(gains(allocator=1.15, fused_optimizer=1.3), 600, seed, noise=0.2)
        was_best = any(len(variant.recipe) == 3 for variant in record.variants)
        return len(record.best.recipe) >= 2 if was_best else None

    outcomes = [outcome for outcome in map(kept, range(80)) if outcome is not None]
    assert len(outcomes) > 30
    assert sum(outcomes) >= 0.95 * len(outcomes)


def test_finds_a_knob_that_only_helps_after_another():
    def truth(recipe):
        both = "amp" in recipe and "channels_last" in recipe
        return 0.1 / (2.0 if both else 1.3 if "channels_last" in recipe else 1.0)

    found = [search(truth, seed=seed)[0].best.recipe for seed in range(40)]
    assert all({"channels_last", "amp"} <= recipe.keys() for recipe in found)
    assert sum(len(recipe) > 2 for recipe in found) <= 3, "a useless setting needs rare luck"


def test_a_rejected_knob_is_never_chosen():
    def truth(recipe):
        if "amp" in recipe:
            raise Stopped("rejected", "wrong")
        return gains(allocator=1.3)(recipe)

    record, _ = search(truth)
    assert "allocator" in record.best.recipe and "amp" not in record.best.recipe
    assert [v.verdict for v in record.variants if "amp" in v.recipe] == ["rejected"]


def test_when_the_winner_fails_on_held_out_data_the_one_before_it_stands(monkeypatch):
    def judge(_, entry):
        if "compile" in entry.recipe:
            raise Stopped("rejected", "accuracy fell")

    monkeypatch.setattr(FakeBench, "judge", judge)
    record, _ = search(gains(allocator=1.3, compile=2.0), budget=600)
    assert record.best.recipe == {"allocator": "on"}
    assert "won the search, but then rejected: accuracy fell" in record.notes[0]


def test_the_reported_figure_is_not_flattered_by_the_search():
    found = [search(gains(allocator=1.1), seed=seed)[0].best.speedup for seed in range(60)]
    found = [speedup for speedup in found if speedup]
    assert len(found) >= 30
    assert sum(s.low <= 1.1 <= s.high for s in found) >= 0.88 * len(found)


@pytest.mark.parametrize("budget", [5, 15, 30, 45, 60, 100])
def test_keeps_to_its_budget(budget):
    record, bench = search(gains(channels_last=1.5, allocator=1.2, compile=1.5), budget)
    assert bench.clock <= budget
    assert budget < 30 or record.best.speedup.low > 1.3


def test_a_slow_start_still_leaves_time_to_search():
    record, _ = search(gains(channels_last=1.5), budget=100, started=65)
    assert record.best.recipe == {"channels_last": "on"}


def test_with_slow_steps_small_gains_are_shown_together():
    small = gains(channels_last=1.07, fused_optimizer=1.07, allocator=1.07, dead_taps=1.07)
    records = [
        search(lambda recipe: 12 * small(recipe), 200, seed, exact=True)[0] for seed in range(30)
    ]
    found = [record for record in records if len(record.best.recipe) >= 3]
    assert len(found) >= 24
    assert "together" in {each.method for record in found for each in record.best.contributions}
    assert not any(
        f"{name}=on" in record.untried for record in found for name in record.best.recipe
    )


def test_with_very_slow_steps_an_engine_still_gets_a_short_race():
    truth, situation = gains(engine=2.5), replace(CPU, mode="infer")
    record, bench = search(lambda r: 60 * truth(r), situation=situation, started=130, exact=True)
    assert "engine" in record.best.recipe
    assert record.best.speedup.value == pytest.approx(2.5, rel=0.25)
    assert bench.clock <= 300


def test_on_a_noisy_machine_small_gains_are_shown_together():
    small = {"channels_last": 1.08, "fused_optimizer": 1.08, "allocator": 1.08, "dead_taps": 1.08}
    records = [search(gains(**small), 200, seed, noise=0.15, exact=True)[0] for seed in range(30)]
    assert sum(len(record.best.recipe.keys() & small) >= 3 for record in records) >= 20
    assert sum(bool(record.best.recipe.keys() - small) for record in records) <= 3


def test_a_group_that_holds_a_harmful_setting_is_taken_apart():
    truth = gains(channels_last=0.5, fused_optimizer=1.5)
    record, _ = search(lambda recipe: 15 * truth(recipe), 300, exact=True)
    assert len(record.variants[0].recipe) > 2
    assert record.best.recipe == {"fused_optimizer": "on"}


def test_cheap_ideas_come_before_costly_ones():
    _, bench = search(gains())
    names = [name for recipe in bench.opened for name in recipe]
    assert names.index("compile") > max(map(names.index, ["amp", "allocator", "channels_last"]))


INFERENCE = replace(CPU, mode="infer", precisions={})


def test_engines_come_first_and_each_inherits_the_settings_of_the_best():
    def truth(recipe):
        rewritten = "dead_taps" in recipe
        by_engine = {"openvino": 4.5, "onnxruntime": 7.0 if rewritten else 3.5}
        gain = by_engine.get(recipe.get("engine"), 1.0)
        return 0.1 / gain / (1.2 if rewritten else 1.0) / (1.5 if "int8" in recipe else 1.0)

    record, bench = search(truth, situation=INFERENCE, exact=True)
    assert bench.opened[1].keys() == {"engine"}
    assert record.best.recipe == {"engine": "onnxruntime", "dead_taps": "on"}
    assert "an engine is 8." in record.untried["compile=on"]
    record, _ = search(truth, situation=INFERENCE)
    assert record.best.recipe == {"engine": "onnxruntime", "dead_taps": "on", "int8": "static"}


def test_an_engine_that_wins_only_with_its_rewrite_is_found():
    def truth(recipe):
        return 0.1 / (2.0 if {"engine", "dead_taps"} <= recipe.keys() else 1.0)

    record, _ = search(truth, situation=INFERENCE, exact=True)
    assert record.best.recipe.keys() == {"engine", "dead_taps"}


def test_int8_is_also_tried_without_a_rewrite_that_helped_in_float():
    def truth(recipe):
        if "int8" in recipe:
            return 0.05 if "dead_taps" in recipe else 0.01
        return gains(engine=4.0, dead_taps=1.3)(recipe)

    record, _ = search(truth, situation=INFERENCE)
    assert record.best.recipe.keys() == {"engine", "int8"}


@pytest.mark.parametrize("budget", [90, 110, 130])
def test_small_refinements_dont_use_up_the_time_that_int8_needs(budget):
    large = replace(INFERENCE, modules=150, parameters=25_000_000)
    record, _ = search(gains(engine=1.3, dead_taps=1.2, int8=3.0), budget, situation=large)
    assert "int8" in record.best.recipe


def test_pytorch_wins_where_only_its_settings_together_beat_an_engine():
    def truth(recipe):
        return 0.1 / 1.6 if "engine" in recipe else gains(channels_last=1.5, compile=1.5)(recipe)

    record, _ = search(truth, 600, situation=INFERENCE, exact=True)
    assert record.best.recipe == {"channels_last": "on", "compile": "on"}


def test_a_batch_is_not_split_unless_an_engine_has_won():
    record, bench = search(gains(engine=0.5), situation=INFERENCE, exact=True)
    assert not any("streams" in recipe for recipe in bench.opened)
    assert "none was faster" in record.untried["streams=2"]


def proposed(situation, base=(), **limits):
    ideas, untried = gather_ideas(dict(base), situation, Limits(**limits))
    return [setting for idea in ideas for setting in idea.settings.items()], untried


def test_nothing_is_tried_that_the_hardware_rules_out():
    settings, untried = proposed(replace(CPU, precisions={}))
    assert not {"amp", "tf32", "pin_memory", "cudnn_autotune", "device"} & dict(settings).keys()
    assert "emulates" in untried["amp"]
    assert "CUDA" in untried["tf32"]


def test_a_gpu_gets_its_own_ideas():
    gpu = replace(CPU, device="cuda", precisions={"cuda": {"bf16", "fp16", "tf32"}})
    settings, _ = proposed(gpu)
    assert {"tf32", "pin_memory", "cudnn_autotune", "amp"} <= dict(settings).keys()
    assert "threads" not in dict(settings)


def test_skip_allow_exact_and_the_baselines_own_settings():
    settings, untried = proposed(CPU, {"threads": 2}, exact=True, skip=["compile"])
    assert not {"amp", "compile", "batch_size", "threads"} & dict(settings).keys()
    assert "--allow" in untried["batch_size"]
    assert ("batch_size", 16) in proposed(CPU, allow=["batch_size"])[0]


def test_counts_respect_the_usable_cores_on_a_big_host():
    settings, _ = proposed(replace(CPU, threads=64, data_share=0.5))
    counts = [(name, value) for name, value in settings if name in ("threads", "workers")]
    assert sorted(counts) == [("threads", 1), ("threads", 2), ("workers", 1), ("workers", 2)]


def test_on_a_gpu_it_finds_settings_that_gain_only_together():
    def seconds(recipe):
        kernels = 0.01 / (3 if "amp" in recipe else 1) / (1.5 if "compile" in recipe else 1)
        return max(kernels, 0.001 if "cuda_graph" in recipe else 0.01)

    gpu = replace(CPU, device="cuda", precisions={"cuda": {"bf16", "fp16", "tf32"}})
    record, _ = search(seconds, situation=gpu, noise=0.02, budget=200)
    assert {"amp", "cuda_graph", "compile"} <= record.best.recipe.keys()
    assert record.best.speedup.value == pytest.approx(4.5, rel=0.06)
