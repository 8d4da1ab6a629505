"""What a variant's loader yields is checked, and so is what starting an epoch costs."""

import random
import subprocess
import sys
import time

import pytest
import tiny
import torch
from script_texts import script
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

import hotlap
from hotlap import Workload
from hotlap.data.loaders import streams
from hotlap.data.loaders.same_stream import check_stream
from hotlap.data.sources import reconfigured
from hotlap.errors import Rejected
from hotlap.knobs.base import Knob
from hotlap.runners.epoch_starts import EpochStarts, charge
from hotlap.runners.runner import Runner
from hotlap.runners.stepper import Steps
from hotlap.trials.samples import check_samples


@pytest.fixture(autouse=True)
def however_busy_the_machine(monkeypatch):
    monkeypatch.setattr(streams, "_PASS_SECONDS", 60)
    monkeypatch.setattr(streams, "_ALL_SECONDS", 60)


class Points(Dataset):
    """Each is near its index, and has the index as its label."""

    def __init__(self, augment="", count=96):
        self.augment, self.count, self.epoch = augment, count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        point = index + torch.arange(6) / 8 + self.epoch
        if self.augment == "flip" and random.random() < 0.5:
            point = point.flip(0)
        return point + (torch.rand(6) if self.augment == "noise" else 0), index


class Frozen(Points):
    def __getitem__(self, index):
        random.seed(index), torch.default_generator.manual_seed(index)
        return super().__getitem__(index)


def collating(change):
    return lambda loader: reconfigured(loader, collate_fn=lambda s: change(default_collate(s)))


def frozen(loader):
    return reconfigured(loader, dataset=Frozen(loader.dataset.augment, len(loader.dataset)))


def in_order(loader):
    return DataLoader(loader.dataset, loader.batch_size)


def without_the_end(loader):
    return reconfigured(loader, batch_sampler=list(loader.batch_sampler)[:-1])


def lasting(loader):
    return reconfigured(loader, num_workers=1, persistent_workers=True)


MISLABELS = collating(lambda batch: [batch[0].roll(1, 0), batch[1]])


@pytest.mark.parametrize(
    ("fault", "augment", "words"),
    [
        (collating(lambda batch: [part[:-1] for part in batch]), "", "drops samples"),
        (without_the_end, "", "batches in an epoch"),
        (collating(lambda b: [part[[0, *range(7)]] for part in b]), "noise", "repeats some"),
        (MISLABELS, "", "another's label"),
        (MISLABELS, "noise", "unlike the baseline's"),
        (frozen, "noise", "vary less"),
        (frozen, "flip", "vary less"),
        (lasting, "", "other values"),
        (in_order, "", "other values"),
    ],
)
def test_a_faulty_loader_is_rejected(fault, augment, words):
    loader = DataLoader(Points(augment, 96 if augment == "flip" else 1000), 8, shuffle=True)
    with pytest.raises(Rejected, match=words):
        check_stream(loader, fault(loader))


def mixed_up(samples):
    points, labels = default_collate(samples)
    return points * random.choice([1, 2, 3]), labels


@pytest.mark.parametrize(
    ("augment", "collate"), [("", None), ("noise", None), ("flip", None), ("", mixed_up)]
)
def test_other_draws_pass_and_are_called_so(augment, collate):
    loader = DataLoader(Points(augment), 8, shuffle=True, collate_fn=collate)
    text = check_stream(loader, reconfigured(loader, num_workers=2))
    assert "the same samples and labels" in text
    assert ("other random draws" in text) == bool(augment or collate)
    assert loader.dataset.epoch == 0


def test_a_stream_is_compared_before_padding_and_in_any_order():
    class Sentences(IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            lengths = range(1, 21)[info.id :: info.num_workers] if info else range(1, 21)
            return (torch.ones(length) for length in lengths)

    loader = DataLoader(Sentences(), 4, collate_fn=torch.nn.utils.rnn.pad_sequence)
    assert "same samples" in check_stream(loader, reconfigured(loader, num_workers=2))
    loader = DataLoader(Sentences(), 4, drop_last=True, collate_fn=loader.collate_fn)
    with pytest.raises(Rejected, match="gives 16 for 20"):
        check_stream(loader, reconfigured(loader, num_workers=2))


def test_any_knob_that_touches_the_loader_is_checked(tmp_path):
    class Faulty(Knob):
        def on_loader(self, loader):
            return MISLABELS(loader)

    runner = Runner(Workload(tiny.mlp(), DataLoader(Points(), 8)), {}, "infer", tmp_path)
    assert check_samples(runner, tmp_path) == ""
    runner.data = Faulty("on", runner.context).on_loader(runner.data)
    with pytest.raises(Rejected, match="another's label"):
        check_samples(runner, tmp_path)


STATEFUL = """
class Rows(Dataset):
    def __init__(self, keeps): self.keeps, self.kept, self.own = keeps, {}, torch.Generator()
    def __len__(self): return 32
    def __getitem__(self, index):
        row = torch.rand(8, generator=self.own)
        return self.kept.setdefault(index, row) if self.keeps else row, index % 3
"""


def test_a_scripts_trial_rejects_workers_that_lose_its_cache_or_its_labels():
    loop = "for _ in range(10_000):\n    for x, y in loader: update(x, y)\n"
    caching = script(STATEFUL + "loader = DataLoader(Rows(True), 8)\n" + loop)
    (row,) = tiny.compare(caching, "workers=1").variants
    assert (row.verdict, "`dataset.kept`" in row.reason) == ("rejected", True)
    body = """
def collate(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x, y.roll(1) if torch.utils.data.get_worker_info() else y
loader = DataLoader(first(64), 8, collate_fn=collate)
"""
    (row,) = tiny.compare(script(body + loop), "workers=1").variants
    assert (row.verdict, "its loader" in row.reason) == ("rejected", True)


def test_run_reseeds_one_loader_and_leaves_the_other_alone():
    body = """
for keeps in (False, True):
    loader, seen = DataLoader(Rows(keeps), 8), set()
    for _ in range(3):
        for x, y in loader:
            seen.update(map(tuple, x.tolist())), update(x, y)
    print(len(seen), x.is_shared())
"""
    words = [sys.executable, "-m", "hotlap", "run", script(STATEFUL + body), "--set", "workers=2"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.stdout.split() == ["96", "True", "32", "False"], done.stderr
    assert done.stderr.count("leaves a loader alone: `dataset.kept`") == 1


def test_a_batch_size_that_loses_samples_to_drop_last_says_so():
    workload = Workload(tiny.mlp(), DataLoader(tiny.vectors(100), 10, drop_last=True))
    with pytest.warns(UserWarning, match="36 more samples"):
        (knob,) = hotlap.apply("batch_size=64", workload, mode="infer")._runner.settings.knobs
    with pytest.raises(Rejected, match="36 more samples"):
        knob.check()


def test_a_block_carries_its_share_of_a_start_whether_or_not_it_met_one():
    # Epochs of 100 steps of 10 ms, of which 2 ms are waiting; a start waits 502 ms instead.
    for met in (0, 1):
        steps = Steps(0.1 + 0.5 * met, waited=0.02 + 0.5 * met, each=[0.01] * 10)
        charge(steps, 0.502, met, 100)
        assert steps.seconds == pytest.approx(10 * (100 * 0.01 + 0.5) / 100)


def test_slowly_starting_workers_are_charged_to_blocks_that_never_see_them_start(tmp_path):
    loader = DataLoader(
        tiny.vectors(160), 8, num_workers=1, worker_init_fn=lambda _: time.sleep(0.5)
    )
    runner = Runner(Workload(tiny.mlp(), loader), {}, "infer", tmp_path)
    runner.advance(1)
    _, steps = EpochStarts(runner).block(2, 10)
    assert runner.epochs_begun() == 1
    assert steps.seconds - sum(steps.each) > 0.1 * 10 / 20
