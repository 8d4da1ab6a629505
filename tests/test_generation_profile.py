"""Profiling jobs that generate: through `generate`, or in a loop written by hand."""

import math
from pathlib import Path

import pytest
import torch
from greenlet import greenlet
from script_texts import script
from tiny_transformers import VOCABULARY, SmallGpt, hugging_face
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import hotlap
from hotlap.generation import batching
from hotlap.generation.loops import CACHED, GROWN, SLID, Follower
from hotlap.generation.tally import Tally
from hotlap.profiling import profiler
from hotlap.runners.runner import Runner
from hotlap.runners.stepper import OutOfSteps
from hotlap.scripts.length import planned_steps
from hotlap.scripts.watching import WatchedLoop

PROMPT = torch.arange(3, 9)[None]


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(batching, "_SECONDS", math.inf)
    torch.set_num_threads(1)


def profiled(model, step, data=(PROMPT,), steps=2):
    """In this process."""
    runner = Runner(hotlap.Workload(model, list(data), step=step), {}, "infer", Path())
    passes = profiler.Profiler(runner, {}, 0, Path())
    passes.warm_up(1)
    passes.try_batching()
    passes.count()
    passes.capture_operators(Path())
    passes.measure_machine()
    passes.time_steps(steps, steps, 60)
    return passes.result("job.py:workload")


def generating(tokens, **options):
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return lambda model, ids: model.generate(ids, do_sample=False, **lengths, **options)


def by_hand(model, ids, tokens=6, window=100):
    for _ in range(tokens):
        ids = torch.cat([ids, model(ids[:, -window:])[:, -1:].argmax(2)], 1)
    return ids


def flops_of(run):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def steps_of(job):
    """What is found in a loop, step by step, with the job's length as it is read at each."""
    found = []

    def drive():
        while True:
            steps, over_tokens = loop.advance(1), loop.finder.loops.is_inside_loop
            frame = loop._loop.gr_frame
            found.append((steps.samples, steps.new_tokens, planned_steps(frame, None, over_tokens)))

    def drive_to_the_end():
        with pytest.raises(OutOfSteps):
            drive()

    loop = WatchedLoop("infer", Path(), drive_to_the_end)
    loop.attach()
    try:
        with torch.no_grad():
            greenlet(job).switch()  # so that no loop of pytest's is around it
    finally:
        loop.detach()
    return found


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(VOCABULARY, 8), nn.GRU(8, 8, batch_first=True)
        self.out = nn.Linear(8, VOCABULARY)

    def forward(self, ids, state=None):
        hidden, state = self.cell(self.embed(ids), state)
        return self.out(hidden), state


def test_a_long_generation_is_counted_from_a_few_of_its_calls():
    model, step = hugging_face("gpt2", "causal", attn_implementation="eager").eval(), generating(80)
    profile = profiled(model, step)
    found, layers = profile.generation, {layer.path: layer for layer in profile.layers}
    assert (found.by_hand, found.texts, found.prompt_tokens, found.new_tokens) == (False, 1, 6, 80)
    # Keys and values, in 2 layers of width 16, for all the tokens but the last.
    assert found.cache_bytes == 2 * 2 * 16 * (6 + 79) * 4
    assert found.seconds == pytest.approx(profile.step.seconds)
    assert found.decode_bytes > 4 * VOCABULARY * 16
    assert found.batching.prompts == 8
    assert layers["lm_head"].calls == 80
    assert layers["lm_head"].forward_flops == 80 * 2 * 16 * VOCABULARY
    expected = flops_of(lambda: step(model, PROMPT))
    assert profile.totals.forward_flops == pytest.approx(expected, rel=0.1)
    assert [call.path for call in profile.calls].count("lm_head") == 2
    assert next(each.calls for each in profile.operators if each.name == "aten::addmm") == 80 * 8
    assert Path("trace.json").read_text().count('"lm_head"') < 40
    assert not {"hot-layer", "host-sync", "no-cache"} & {each.code for each in profile.findings}
    assert not any("engine" in each.knobs for each in profile.findings)


def test_both_halves_of_an_encoder_decoder_are_counted():
    model = hugging_face("t5", "translate", attn_implementation="eager").eval()
    step = generating(4, num_beams=2)
    profile = profiled(model, step, [PROMPT.repeat(3, 1)])
    found, layers = profile.generation, {layer.path: layer for layer in profile.layers}
    assert (found.texts, found.new_tokens, found.batching) == (3, 12, None)
    assert min(found.encoder_seconds, found.prefill_seconds, found.decode_seconds) > 0
    assert found.first_token_seconds > found.encoder_seconds + found.prefill_seconds
    assert layers["encoder"].forward_flops == 3 * flops_of(lambda: model.encoder(PROMPT))
    assert profile.totals.forward_flops == flops_of(lambda: step(model, PROMPT.repeat(3, 1)))


def test_passes_that_meet_texts_of_other_lengths_are_brought_to_the_timed_steps():
    def step(model, ids):
        return generating(int(ids[0, 0]))(model, ids)

    prompts = [PROMPT + 1, PROMPT + 9, PROMPT + 4, PROMPT, PROMPT + 2]
    profile = profiled(hugging_face("gpt2", "causal").eval(), step, prompts, steps=1)
    head = next(layer for layer in profile.layers if layer.path == "lm_head")
    assert head.calls == pytest.approx(profile.generation.new_tokens)
    assert head.forward_flops == pytest.approx(head.calls * 2 * 16 * VOCABULARY, abs=1)


def test_padding_after_a_text_has_ended_is_no_new_token():
    model, prompts = hugging_face("gpt2", "causal").eval(), torch.cat([PROMPT, PROMPT + 20])
    first = model.generate(prompts, max_new_tokens=5, eos_token_id=None)[:, 6:].tolist()
    assert first[0][0] not in first[1]
    with (tally := Tally()).counting():
        model.generate(prompts, max_new_tokens=5, eos_token_id=first[0][0])
    assert (tally.tokens, tally.rounds) == (1 + 5, 5)


def test_a_workloads_own_loop_without_a_cache_is_a_finding():
    profile = profiled(model := SmallGpt(), by_hand, [torch.cat([PROMPT, PROMPT + 1])])
    found = profile.generation
    assert (found.by_hand, found.texts, found.new_tokens, found.cache_bytes) == (True, 2, 12, None)
    assert 6 / 7 < found.recomputed_seconds / found.decode_seconds < 10 / 11
    finding = next(each for each in profile.findings if each.code == "no-cache")
    assert finding.share == pytest.approx(found.recomputed_seconds / profile.step.seconds)
    assert profile.totals.forward_flops == 2 * flops_of(lambda: by_hand(model, PROMPT))


def links(calls, module=None):
    follower, module, found = Follower(), module or nn.Identity(), []
    for args, kwargs in calls:
        found.append(follower.link(module, tuple(map(torch.tensor, args)), kwargs).kind)
        follower.returned(module, torch.zeros(1, VOCABULARY))
    return found[1:]


def test_which_calls_continue_each_other():
    def given(*inputs, module=None):
        return links([((each,), {}) for each in inputs], module)

    assert given([[5, 7]], [[5, 7, 4]], [[7, 4, 9]], [[1, 2, 3]]) == [GROWN, SLID, ""]
    assert given([[5], [7]], [[5], [7], [4]]) == [GROWN]  # time comes first
    assert given([[5, 7], [5, 8]], [[5, 8, 1], [5, 8, 2]]) == [GROWN]  # beams
    assert links([(([[9, 9]], [[1]]), {}), (([[9, 9]], [[1, 4]]), {})]) == [GROWN]
    at = [(([[5, 7]],), {"start": 0}), (([[4]],), {"start": 2}), (([[4]],), {"start": 3})]
    assert links(at) == [CACHED, CACHED]
    # A benchmark's constant input, single ids, and the mask or positions of a longer text.
    assert given([[1, 1, 1]], [[1, 1, 1]]) == given([[3]], [[4]]) == [""]
    assert given([[1, 2], [2, 1]], [[2, 2], [1, 1]]) == [""]  # a table of categories
    assert links([(([[5, 7]], [[1, 1]]), {}), (([[8, 6, 2]], [[1, 1, 1]]), {})]) == [""]
    assert given([[0, 1]], [[0, 1, 2]], module=nn.Embedding(3, 1)) == [""]


def test_a_scripts_step_is_its_whole_loop():
    model = SmallGpt()

    def job():
        for start in range(3):
            by_hand(model, PROMPT.repeat(2, 1) + start, window=8)

    assert steps_of(job) == [(2, 12, 3), (2, 12, 3), (2, 12, None)]


def test_a_loop_that_carries_its_state_and_a_prefill_outside_it():
    model = Recurrent()

    def job():
        for start in range(2):
            logits, state = model(PROMPT + start)
            for _ in range(4):
                logits, state = model(logits[:, -1:].argmax(2), state)

    assert steps_of(job) == [(1, 5, 2), (1, 5, None)]


def test_a_loop_over_parts_of_a_model_has_its_encoder_in_the_step():
    model, encoder = SmallGpt(), nn.Linear(4, 32)

    def job():
        for _ in range(4):
            memory, ids = encoder(torch.ones(1, 1, 4)), PROMPT[:, ::2]
            for _ in range(5):
                logits = model.out(model.norm(model.embed(ids) + memory))
                ids = torch.cat([ids, logits[:, -1:].argmax(2)], 1)

    assert [step[:2] for step in steps_of(job)][-3:] == [(1, 5)] * 3


def test_scoring_texts_is_no_generation():
    model = SmallGpt()
    found = steps_of(lambda: [model(PROMPT * scale) for scale in range(1, 5)])
    assert [step[:2] for step in found] == [(1, 0)] * 4


_IN_PARTS = """
model = nn.ModuleDict({"encoder": nn.Linear(4, 100), "decoder": nn.Linear(100, 100)})
encoder, decoder = model.values()
with torch.no_grad():
    while True:
        hidden = encoder(torch.ones(12, 4))
        for _ in range(12):
            hidden = decoder(hidden)
"""


def test_a_part_that_runs_in_one_step_of_twelve_has_its_share():
    result = hotlap.profile(script(_IN_PARTS), mode="infer", steps=24, progress=False)
    layers = {layer["path"]: layer for layer in result.to_dict()["layers"]}
    assert layers["encoder"]["forward_flops"] == pytest.approx(2 * 4 * 100, abs=1)
    assert layers["decoder"]["forward_flops"] == pytest.approx(12 * 2 * 100 * 100, abs=1)
    assert layers["encoder"]["calls"] == pytest.approx(1 / 12)


_SAMPLING = """
gpt = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)).eval()
with torch.no_grad():
    for _ in range(400):
        ids = torch.randint(50, (2, 3))
        for _ in range(10):
            ids = torch.cat([ids, gpt(ids)[:, -1].softmax(1).multinomial(1)], 1)
"""


def test_a_scripts_loop_in_the_report():
    result = hotlap.profile(script(_SAMPLING), mode="infer", steps=2, progress=False)
    assert result.to_dict()["generation"]["new_tokens"] == 20
    for report in (str(result), result._repr_html_()):
        assert "20 new tokens in 2 texts" in report
        assert "no-cache" in report


def test_compare_counts_new_tokens_and_checks_a_loops_calls():
    options = {"mode": "infer", "pairs": 1, "progress": False}
    result = hotlap.compare(script(_SAMPLING), ["torchscript=script"], **options)
    record = result.to_dict()
    assert record["job"]["generates"]
    for row in (record["baseline"], *record["variants"]):
        assert row["tokens_per_second"] == pytest.approx(10 * row["samples_per_second"])
    assert "outputs" in record["variants"][0]["check"]
