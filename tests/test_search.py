"""What `tune` chooses, on a fake clock."""

import random
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fake_bench import FakeBench, gaussian_noise, recording

from hotlap.knobs import registry
from hotlap.knobs.situation import Situation
from hotlap.machine.environment import describe_environment
from hotlap.results.schema import Job, Measured, Tuning
from hotlap.search import winners
from hotlap.search.candidates import Candidates, Limits
from hotlap.search.tune import tune
from hotlap.trials.entry import Stopped
from hotlap.trials.session import Session

CPU = Situation(
    mode="train",
    cores=2,
    threads=2,
    modules=50,
    batch_size=8,
    precisions={"cpu": {"bf16"}},
    recording=recording(),
)
ENVIRONMENT = describe_environment(torch.device("cpu"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"cores": 1}, "cores"), ({"threads": 1}, "threads"), ({"batch_size": 1}, "a batch of 1")],
)
def test_an_untried_knob_gives_the_real_cause(changes, cause):
    assert (
        cause in Candidates({}, replace(CPU, mode="infer", **changes), Limits()).untried["streams"]
    )


def gains(**factors):
    def seconds(recipe):
        result = 0.1
        for name in recipe:
            result /= factors.get(name, 1.0)
        return result

    return seconds


def search(
    truth,
    budget=300,
    seed=0,
    noise=0.08,
    situation=CPU,
    started=0,
    steps=None,
    remembering=False,
    **limits,
):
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
        batch_size=1,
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
        job_steps=steps,
    )
    if not remembering:
        shutil.rmtree(winners.winner_file(record, "").parent, ignore_errors=True)
    session = Session(bench, record, 0.0, lambda _: None, lambda _: None, random.Random(seed))
    session.update_if_due = lambda: None
    bench.announced = []
    session.announce = lambda line: bench.announced.append((bench.clock, line))
    tune(session, Limits(**limits), None)
    return record, bench


def test_finds_the_combination_and_what_each_part_contributes():
    record, bench = search(gains(channels_last=1.4, fused_optimizer=1.25, amp=0.7, threads=0.6))
    assert record.best.recipe == {"channels_last": "on", "fused_optimizer": "on"}
    assert record.best.speedup.value == pytest.approx(1.75, rel=0.06)
    assert len(record.best.timings) == 5
    for each, truth in zip(record.best.contributions, (1.4, 1.25), strict=True):
        assert each.method == "left out" and each.speedup.low < truth < each.speedup.high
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
    assert "allocator" in record.variants[0].recipe and record.variants[0].verdict == "faster"
    assert record.best.recipe == {"compile": "on"}


def test_a_real_gain_is_not_pruned_for_one_noisy_pair():
    def kept(seed):
        record, _ = search(gains(allocator=1.15, fused_optimizer=1.3), 600, seed, noise=0.2)
        return {"allocator", "fused_optimizer"} <= record.best.recipe.keys()

    assert sum(map(kept, range(30))) >= 28


def test_finds_a_knob_that_only_helps_after_another():
    def truth(recipe):
        both = "amp" in recipe and "channels_last" in recipe
        return 0.1 / (2.0 if both else 1.3 if "channels_last" in recipe else 1.0)

    found = [search(truth, seed=seed)[0].best.recipe for seed in range(40)]
    assert all({"channels_last", "amp"} <= recipe.keys() for recipe in found)
    assert sum(len(recipe) > 2 for recipe in found) <= 3, "a useless setting needs rare luck"


def test_a_large_gain_that_another_setting_cancels_is_tried_alone_next():
    def truth(recipe):
        if "fused_optimizer" not in recipe:
            return 0.1
        return 0.15 if "allocator" in recipe else 0.04

    phases = {"data": 0.01, "forward": 0.07, "backward": 0.12, "optimizer": 0.8}
    situation = replace(CPU, recording=recording(faults=0.3, **phases))
    record, bench = search(truth, situation=situation, exact=True)
    assert {"fused_optimizer", "allocator"} <= bench.opened[1].keys()
    assert bench.opened[2] == record.best.recipe == {"fused_optimizer": "on"}


def test_a_rejected_knob_is_never_chosen():
    def truth(recipe):
        if "amp" in recipe:
            raise Stopped("rejected", "wrong")
        return gains(allocator=1.3)(recipe)

    record, _ = search(truth)
    assert "allocator" in record.best.recipe and "amp" not in record.best.recipe
    assert {v.verdict for v in record.variants if "amp" in v.recipe} == {"rejected"}


def test_when_the_winner_fails_on_held_out_data_the_one_before_it_stands(monkeypatch):
    def judge(_, entry):
        if "compile" in entry.recipe:
            raise Stopped("rejected", "accuracy fell")

    monkeypatch.setattr(FakeBench, "judge", judge)
    record, _ = search(gains(allocator=1.3, compile=2.0), budget=600)
    assert "allocator" in record.best.recipe and "compile" not in record.best.recipe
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
    assert "channels_last" in record.best.recipe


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
    truth, situation = gains(engine=2.5), INFERENCE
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


def test_the_predicted_best_recipe_comes_first_and_its_gain_is_said_at_once():
    _, bench = search(gains(amp=1.6, channels_last=1.2, fused_optimizer=1.1))
    assert {"amp", "channels_last", "fused_optimizer"} <= bench.opened[1].keys()
    seconds, line = bench.announced[0]
    assert seconds < 4
    assert float(re.match(r"Provisional: ([\d.]+)×", line)[1]) == pytest.approx(2.1, rel=0.15)


def test_the_recording_decides_what_is_tried_first():
    def first(**recorded):
        nothing = {"half": 1, "faults": 0, "tiny": 0, "convolutions": 0, "calls": 0}
        situation = replace(CPU, recording=recording(**nothing | recorded))
        return search(gains(), 20, situation=situation)[1].opened[1]

    assert first(forward=0.4, optimizer=0.6) == {"fused_optimizer": "on"}
    assert first(forward=1, faults=0.6) == {"allocator": "on"}
    assert first(forward=0.4, data=0.6) == {"pipeline": "batched", "workers": 2}


@pytest.mark.parametrize("budget", [10, 20, 40, 80, 160])
@pytest.mark.parametrize("step", [0.1, 0.4, 1.0])
def test_it_never_ends_with_budget_left_and_candidates_untried(step, budget):
    record, bench = search(lambda _: step, budget)
    is_cut_short = any("budget" in reason for reason in record.untried.values())
    # What may be left is the time for the reports, and less than one more pair of processes.
    assert not is_cut_short or bench.clock > budget - 4 - 10 * step
    assert record.best.verdict == "inconclusive" or not is_cut_short


def test_too_small_a_budget_is_inconclusive_and_names_one_that_is_enough():
    def truth(recipe):
        return 10 * gains(compile=2.0)(recipe)

    record, _ = search(truth, budget=40)
    assert (record.best.verdict, record.best.recipe) == ("inconclusive", {})
    record, _ = search(truth, budget=record.budget_needed)
    assert "compile" in record.best.recipe
    record, _ = search(gains(), budget=600)
    assert (record.best.verdict, record.budget_needed) == ("same", None)


def test_a_recipe_must_pay_back_within_the_job():
    truth = gains(channels_last=1.3, compile=1.5)
    # Compiling saves 0.026 s a step, and takes 5 s even with its cache filled.
    short, _ = search(truth, steps=160)
    assert short.best.recipe == {"channels_last": "on"}
    assert short.best.saved_seconds == pytest.approx(16 * (1 - 1 / 1.3), rel=0.2)
    assert any("pay back" in why for name, why in short.untried.items() if "compile" in name)
    long, _ = search(truth, steps=1000)
    assert long.best.recipe == {"channels_last": "on", "compile": "on"}
    assert long.best.saved_seconds == pytest.approx(100 * (1 - 1 / 1.95) - 5, rel=0.1)


def test_a_winner_is_remembered_for_its_model_and_tried_first_within_the_limits():
    truth = gains(threads=1.5, amp=1.5)
    won = search(truth)[0].best.recipe
    assert won == {"threads": 1, "amp": "bf16"}
    other = replace(CPU, architecture="another")
    assert search(truth, 10, situation=other, remembering=True)[1].opened[1] != won
    assert search(truth, remembering=True)[1].opened[1] == won
    _, bench = search(truth, remembering=True, exact=True)
    assert not any("amp" in recipe for recipe in bench.opened)


def test_the_search_names_no_knob():
    folder = Path(winners.__file__).parent
    quoted = re.findall(r'"(\w+)"', "".join(path.read_text() for path in folder.glob("*.py")))
    assert "faster" in quoted and not registry.all_knobs().keys() & quoted


INFERENCE = replace(CPU, mode="infer", precisions={}, recording=recording(forward=1))


def test_each_engine_inherits_the_settings_of_the_best():
    def truth(recipe):
        rewritten = "dead_taps" in recipe
        by_engine = {"openvino": 4.5, "onnxruntime": 7.0 if rewritten else 3.5}
        gain = by_engine.get(recipe.get("engine"), 1.0)
        return 0.1 / gain / (1.2 if rewritten else 1.0) / (1.5 if "int8" in recipe else 1.0)

    record, _ = search(truth, situation=INFERENCE, exact=True)
    assert record.best.recipe == {"engine": "onnxruntime", "dead_taps": "on"}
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


def test_a_recipe_that_takes_far_longer_than_guessed_leaves_time_for_the_others(monkeypatch):
    monkeypatch.setattr(FakeBench, "preparing", {"int8": (1000, 1)})
    record, _ = search(gains(engine=2.0, int8=2.0), 120, situation=INFERENCE)
    assert "engine" in record.best.recipe and "int8" not in record.best.recipe
    assert record.budget_needed > 120


def test_pytorch_wins_where_only_its_settings_together_beat_an_engine():
    def truth(recipe):
        return 0.1 / 1.6 if "engine" in recipe else gains(channels_last=1.5, compile=1.5)(recipe)

    record, _ = search(truth, 600, situation=INFERENCE, exact=True)
    assert record.best.recipe == {"channels_last": "on", "compile": "on"}


def test_a_batch_is_split_only_in_an_engine():
    _, bench = search(gains(engine=0.5), situation=INFERENCE, exact=True)
    split = [recipe for recipe in bench.opened if "streams" in recipe]
    assert split and all("engine" in recipe for recipe in split)


def proposed(situation, base=(), **limits):
    found = Candidates(dict(base), situation, Limits(**limits))
    return [
        setting for each in found.opportunities for setting in each.settings.items()
    ], found.untried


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
    settings, _ = proposed(replace(CPU, threads=64, recording=recording(data=1, forward=1)))
    counts = [(name, value) for name, value in settings if name in ("threads", "workers")]
    assert sorted(counts) == [("threads", 1), ("threads", 2), ("workers", 1), ("workers", 2)]


def test_on_a_gpu_it_finds_settings_that_gain_only_together():
    def seconds(recipe):
        kernels = 0.01 / (3 if "amp" in recipe else 1) / (1.5 if "compile" in recipe else 1)
        return max(kernels, 0.001 if "cuda_graph" in recipe else 0.01)

    gpu = replace(CPU, device="cuda", precisions={"cuda": {"bf16", "fp16", "tf32"}})
    gpu = replace(gpu, recording=recording(calls=0.5))
    record, _ = search(seconds, situation=gpu, noise=0.02, budget=200)
    assert {"amp", "cuda_graph", "compile"} <= record.best.recipe.keys()
    assert record.best.speedup.value == pytest.approx(4.5, rel=0.06)
