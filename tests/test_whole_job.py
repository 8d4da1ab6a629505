"""Knobs that gain only after the first epoch, and the estimate of the whole job."""

import math
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from script_texts import script
from test_search import CPU
from torch.utils.data import DataLoader, Dataset

from hotlap import Workload
from hotlap.knobs.base import Knob
from hotlap.knobs.opportunities import Bottleneck, relieving
from hotlap.knobs.optimizer.fused_optimizer import FusedOptimizer
from hotlap.knobs.process.cpu import Allocator
from hotlap.runners.confinement import Confinement
from hotlap.runners.epoch_blocks import EpochBlocks
from hotlap.runners.runner import Runner
from hotlap.search.candidates import Candidates, Limits
from hotlap.search.gains import Gains
from hotlap.trials.entry import Length


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_confined_loader_keeps_its_length_and_gives_each_new_sample_once(shuffle):
    confinement = Confinement()
    loader = confinement.of(DataLoader(range(48), 4, shuffle=shuffle))
    new, repeated = [], []
    for _ in range(2):
        batches = iter(loader)
        for step in range(12):
            confinement.repeats = step % 2 == 1
            batch = next(batches).tolist()
            assert set(batch) <= set(new) if confinement.repeats else set(batch).isdisjoint(new)
            (repeated if confinement.repeats else new).extend(batch)
        assert next(batches, None) is None
    assert sorted(new) == list(range(48)) and len(repeated) == 48 and not confinement.misses


class Remembering(Dataset):
    """On a fake clock, a sample takes 10 s the first time and 1 s later."""

    def __init__(self, count):
        self.count, self.now, self.seen = count, 0.0, set()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.now += 1 if index in self.seen else 10
        self.seen.add(index)
        return torch.zeros(8), 0


class Limited(Knob):
    def cached_share(self, growth, samples):
        room, data = self.value
        return min(1.0, room / (len(data.seen) * growth))


@pytest.mark.parametrize(
    ("epochs", "room", "expected"),
    [(10, 99, (10 + 9 * 1) / 10), (1, 99, 10), (2, 99, 5.5), (10, 4, (10 + 9 * 9.1) / 10)],
)
def test_a_block_is_the_mean_of_the_job(epochs, room, expected, tmp_path, monkeypatch):
    data = Remembering(40)
    runner = Runner(Workload(tiny.mlp(), DataLoader(data, 4, shuffle=True)), {}, "train", tmp_path)
    runner.settings.knobs.append(Limited((room, data), runner.context))
    runner.confine()
    runner.advance(1)
    clock = SimpleNamespace(perf_counter=lambda: data.now, monotonic=time.monotonic)
    monkeypatch.setattr("hotlap.runners.stepper.time", clock)
    blocks = EpochBlocks(runner)
    for _ in range(15):  # long after the new samples have run out
        steps = blocks.block(0, 3, epochs, usual_per_sample=99)[1]
        assert steps.seconds / steps.samples == pytest.approx(expected)


def test_the_search_expects_nothing_more_from_work_that_a_cache_removes(monkeypatch):
    monkeypatch.setattr(Allocator, "fills_cache", True)
    cache, workers, fused = {"allocator": "on"}, {"workers": 2}, {"fused_optimizer": "on"}
    gains = Gains(
        [
            relieving(cache, Bottleneck("decoding", "", "", 0.3, within="waiting"), 0.9),
            relieving(workers, Bottleneck("waiting", "", "", 0.35), 0.5),
            relieving(fused, Bottleneck("updating", "", "", 0.2), 0.5),
        ]
    )
    assert gains.expected(cache | workers, cache) == pytest.approx(0, abs=1e-9)
    assert gains.expected(cache | fused, cache) > 0.1


def test_the_search_expects_more_from_what_caches_leave(monkeypatch):
    monkeypatch.setattr(Allocator, "fills_cache", True)
    cache, layout, batched = {"allocator": "on"}, {"channels_last": "on"}, {"pipeline": "batched"}
    batching = relieving(batched, Bottleneck("waiting", "", "", 0.9), 0.02 / 0.9)
    gains = Gains(
        [
            relieving(cache, Bottleneck("frozen", "", "", 0.9, within="waiting"), 0.8 / 0.9),
            relieving(layout, Bottleneck("convolutions", "", "", 0.8), 0.25),
            replace(batching, outlasts_cache=True),
        ]
    )
    # Of 100 s the cache leaves 20. Each saves 2 s: the layout 20 s, but in one epoch of ten.
    for other in (layout, batched):
        assert gains.expected(cache | other, cache) == pytest.approx(math.log(20 / 18))


def test_a_cache_is_not_tried_in_a_job_of_one_epoch(monkeypatch):
    monkeypatch.setattr(Allocator, "fills_cache", True)
    length = Length(steps=30, epoch_steps=40, batch_size=8, trains=True)
    for steps, trains, is_tried in [(30, 1, 0), (80, 1, 1), (None, 1, 1), (None, 0, 0)]:
        one_epoch = replace(length, steps=steps, trains=trains).is_one_epoch
        found = Candidates({}, CPU, Limits(one_epoch=one_epoch))
        assert ("allocator" in found.untried) != is_tried


# A sample takes 10 ms; or 2 ms if it has been seen, and a knob has hooked into the optimizer.
CACHING = """
class Slow(Dataset):
    def __init__(self, count): self.count, self.seen = count, set()
    def __len__(self): return self.count
    def __getitem__(self, index):
        is_cached = index in self.seen and bool(optimizer._optimizer_step_pre_hooks)
        time.sleep(0.002 if is_cached else 0.01)
        self.seen.add(index)
        return data[index]
training, held_out = DataLoader(Slow(4000), 4, shuffle=True), DataLoader(Slow(1000), 4)
for epoch in {epochs}:
    model.train()
    for x, y in training:
        update(x, y)
    model.eval()
    with torch.no_grad():
        for x, y in held_out:
            model(x)
"""


@pytest.mark.alone
def test_a_script_is_judged_by_all_its_epochs(monkeypatch):
    monkeypatch.setattr(FusedOptimizer, "fills_cache", True)
    result = tiny.compare(script(CACHING.format(epochs="range(5)")), "fused_optimizer=on")
    (row,), plain = result.variants, result.baseline.whole_job
    job = row.whole_job
    assert (row.verdict, job.epochs, job.epochs_assumed) == ("faster", 5, False)
    assert row.speedup.value == pytest.approx(5 * 40 / (40 + 4 * 8), rel=0.25)
    assert job.first_epoch_seconds == pytest.approx(40, rel=0.25)
    assert 8 < job.later_epoch_seconds < 15
    assert plain.validation_seconds == pytest.approx(5 * 10, rel=0.25)
    assert 10 + 4 * 2 < job.validation_seconds < 30
    assert plain.seconds - plain.setup_seconds == pytest.approx(250, rel=0.25)
    assert "cuts the whole job from about" in " ".join(str(result).split())


PHOTOS = """
from PIL import Image
from torchvision.transforms.functional import to_tensor
for index in range(64):
    Image.new("L", (80, 10), index).save(f"{index}.png")
class Photos(Dataset):
    def __len__(self): return 64
    def __getitem__(self, index):
        return to_tensor(Image.open(f"{index}.png").convert("L").resize((8, 1))).flatten(), 0
loader = DataLoader(Photos(), 2, shuffle=True)
for epoch in range(10_000):
    for x, y in loader:
        update(x, y)
"""


def test_data_beyond_the_limit_of_a_real_cache_is_not_credited():
    target = script(f"os.environ['HOTLAP_CACHE_MIB'] = '0.005'\n{PHOTOS}")
    (row,) = tiny.compare(target, "cache=memory").variants
    assert 0 < row.whole_job.cached_share < 0.5


def test_an_unknown_length_is_assumed_and_said_to_be(monkeypatch):
    monkeypatch.setattr(FusedOptimizer, "fills_cache", True)
    result = tiny.compare(script(CACHING.format(epochs="iter(int, 1)")), "fused_optimizer=on")
    assert result.variants[0].whole_job.epochs_assumed
    assert "assumes 10 epochs" in " ".join(str(result).split())
