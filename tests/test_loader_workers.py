"""Workers give the samples that the main process would, or are refused with the cause."""

import gc
import itertools
import multiprocessing
import queue
import random
import sqlite3
import sys
import time
import types
import warnings
import zipfile
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    default_collate,
    get_worker_info,
)

import hotlap
from hotlap.data.loaders import guarded, mentions


@pytest.fixture(autouse=True, scope="module")
def no_worker_is_left():
    before = set(multiprocessing.active_children())
    yield
    gc.collect()
    assert set(multiprocessing.active_children()) <= before


class Samples(Dataset):
    """Its samples are `make(self, index)`, and its attributes are `state`."""

    def __init__(self, make, count=32, **state):
        self.make, self.count = make, count
        vars(self).update(state)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(self, index)


class Stream(IterableDataset):
    def __init__(self, make, **state):
        self.make = make
        vars(self).update(state)

    def __iter__(self):
        return self.make(self)


def applied(loader, recipe="workers=2"):
    """The loader under the recipe, and what hotlap said."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = hotlap.apply(recipe, hotlap.Workload(tiny.mlp(), loader), mode="infer").data
    return data, " ".join(str(each.message) for each in caught if "hotlap" in str(each.message))


def in_workers(dataset, recipe="workers=2", **options):
    data, said = applied(DataLoader(dataset, 4, **options), recipe)
    assert (said, data.num_workers > 0) == ("", True)
    return data


def values(loader, epochs=1):
    return [value for _ in range(epochs) for batch in loader for value in batch.tolist()]


def my_share(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


NOISE = np.random.default_rng(0)


def from_a_global(self, index):
    return NOISE.random()


def from_a_closure():
    generator = torch.Generator().manual_seed(0)
    return lambda self, index: torch.rand((), generator=generator, dtype=torch.float64)


class Jitter:
    shared = np.random.RandomState(0)

    def __call__(self, samples):
        return default_collate(samples) + torch.from_numpy(self.shared.rand(len(samples)))


def nested():
    parts = [Samples(lambda self, _: self.own.random(), own=random.Random(n)) for n in (0, 1)]
    return Subset(ConcatDataset(parts), range(16, 48))


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Samples(from_a_global), {}),
        (Samples(from_a_closure()), {}),
        (nested(), {}),
        (Samples(lambda *_: 0.0), {"collate_fn": Jitter()}),
        (Samples(lambda *_: random.random()), {"worker_init_fn": lambda _: random.seed(0)}),
    ],
)
def test_private_generators_draw_anew_in_each_worker_and_epoch(dataset, options):
    loader = in_workers(dataset, **options)
    drawn = values(loader, 2)
    loader._iterator = None  # new workers, as a script has at each epoch
    assert len({*drawn, *values(loader)}) == 3 * 32


def test_generators_that_are_set_back_or_kept_in_step_still_are():
    dataset = Samples(
        lambda self, _: torch.tensor([self.image.random(), self.mask.random()]),
        image=random.Random(),
        mask=random.Random(),
    )
    loader, epochs = in_workers(dataset), []
    for _ in range(2):
        dataset.image.seed(1), dataset.mask.seed(1)
        epochs.append(values(loader))
    assert epochs[0] == epochs[1]
    assert len({image for image, mask in epochs[0] if image == mask}) == 32


def test_each_worker_reads_an_open_file_from_its_own_position():
    Path("rows").write_bytes(bytes(range(64)))
    with zipfile.ZipFile("rows.zip", "w") as archive:
        for index in range(32):
            archive.writestr(str(index), bytes([index]) * 10_000)

    def read(self, index):
        self.file.seek(index)
        time.sleep(0.002)  # long enough for the other worker to seek
        return torch.tensor([self.file.read(1)[0], self.archive.read(str(index))[-1]])

    with Path("rows").open("rb", buffering=0) as file, zipfile.ZipFile("rows.zip") as archive:
        file.seek(50)
        loader = in_workers(Samples(read, file=file, archive=archive))
        assert values(loader) == [[index, index] for index in range(32)]
        assert file.tell() == 50


def kept_in_a_dict(self, index):
    return self.kept.setdefault(index, float(index))


def kept_in_place(self, index):
    self.kept[index] = index + 1
    return float(index)


def counted(self, index):
    self.fetches += 1
    return float(index)


def counted_together(self, index):
    self.fetches.value += 1
    return float(index)


def shuffled_on_first_use(self, index):
    self.order = self.order or random.sample(range(32), 32)
    return self.order[index]


def seeded_on_first_use(self, index):
    self.own = self.own or random.Random(0)
    return self.own.random()


@lru_cache
def decode(index):
    return float(index)


@pytest.mark.parametrize(
    ("make", "state", "cause"),
    [
        (kept_in_a_dict, {"kept": {}}, "`dataset.kept` changes"),
        (kept_in_place, {"kept": [None] * 1000}, "`dataset.kept"),
        (kept_in_place, {"kept": np.zeros((32, 1000))}, "`dataset.kept` changes"),
        (kept_in_place, {"kept": torch.zeros(32)}, "`dataset.kept` changes"),
        (lambda _, index: decode(index), {}, "`decode` changes"),
        (counted, {"fetches": 0}, "`dataset.fetches` changes"),
        (lambda self, _: next(self.ids), {"ids": itertools.count()}, "`dataset.ids` is a"),
        (lambda self, _: self.jobs.get(), {"jobs": queue.Queue()}, "`dataset.jobs` is a"),
        (shuffled_on_first_use, {"order": None}, "keeps what it draws"),
        (seeded_on_first_use, {"own": None}, "through `dataset.own`"),
    ],
)
def test_state_that_workers_cant_share_is_named(make, state, cause):
    loader = DataLoader(Samples(make, **state), 4)
    data, said = applied(loader)
    assert data is loader
    assert cause in said


def test_connections_logs_and_files_read_in_turn_are_named():
    Path("rows").write_bytes(bytes(range(200)))
    with Path("log").open("w") as log, Path("rows").open("rb") as rows:
        datasets = {
            "`dataset.table` is a sqlite3.Connection": Samples(
                lambda self, _: self.table.execute("select 1").fetchone()[0],
                table=sqlite3.connect(":memory:"),
            ),
            "`log` is open for writing": Samples(lambda _, index: log.write(str(index))),
            "through `rows`": Samples(lambda *_: rows.read(1)[0]),
        }
        for cause, dataset in datasets.items():
            assert cause in applied(DataLoader(dataset, 4))[1]
        assert rows.read(1) == b"\0"
    assert Path("log").read_text() == ""


def test_state_in_an_installed_package_is_found_by_its_effects(monkeypatch):
    package = types.ModuleType("installed")
    package.__file__ = "site-packages/installed.py"
    source = """
import random, time
own, kept = random.Random(0), set()
def noise(self, index): return own.random()
def load(self, index):
    if index not in kept: kept.add(index), time.sleep(0.02)
    return index
"""
    exec(source, vars(package))
    monkeypatch.setitem(sys.modules, "installed", package)
    assert mentions.is_library("installed")
    assert "state that hotlap can't see" in applied(DataLoader(Samples(package.noise), 4))[1]
    assert "fills a cache" in applied(DataLoader(Samples(package.load), 4))[1]


def test_harmless_habits_are_not_refused():
    from torchvision.transforms import v2

    def make(self, index):
        self.file = self.file or Path("rows").open("rb")  # noqa: SIM115
        self.file.seek(index)
        image = torch.full((3, 8, 8), self.file.read(1)[0], dtype=torch.uint8)
        return self.transform(image).max() + self.options.shift + random.SystemRandom().random()

    Path("rows").write_bytes(bytes(range(32)))
    options = types.SimpleNamespace(shift=0, steps_so_far=0)
    transform = v2.Compose([v2.RandomCrop(6), v2.RandomHorizontalFlip()])
    parts = [Samples(make, 8, file=None, options=options, transform=transform) for _ in range(4)]
    loader, found = in_workers(ConcatDataset(parts)), []
    for batch in loader:
        options.steps_so_far += 1
        found += batch.int().tolist()
    assert found == list(range(8)) * 4
    assert loader.num_workers == 2 and not loader._care.gave_way


def test_examining_changes_nothing_and_fetches_little():
    def make(self, index):
        with Path("fetches").open("a") as log:
            log.write(".")
        return self.own.random() + random.random() + np.random.rand() + float(torch.rand(()))

    def states():
        found = (dataset.own.getstate(), random.getstate(), np.random.get_state()[1].tolist())
        return (*found, torch.get_rng_state().tolist(), order.get_state().tolist())

    dataset, order = Samples(make, 10**9, own=random.Random(0)), torch.Generator()
    workload = hotlap.Workload(tiny.mlp(), DataLoader(dataset, 512, True, generator=order))
    before = states()
    assert hotlap.apply("workers=2", workload).data.num_workers == 2
    assert states() == before
    assert 0 < len(Path("fetches").read_text()) < 128
    counter = multiprocessing.Value("i", 0)
    assert "dataset.fetches" in applied(DataLoader(Samples(counted_together, fetches=counter)))[1]
    assert counter.value == 0


def test_lasting_workers_start_again_only_when_the_data_set_has_changed():
    def make(self, index):
        return torch.tensor([self.epoch + self.labels[index], get_worker_info().seed % 2**31])

    dataset = Samples(make, epoch=0, labels=np.zeros(10_000, np.int64))
    loader = in_workers(dataset, "workers=1")
    first, second = values(loader)[9], values(loader)[9]
    assert first == second
    dataset.epoch = 5
    assert values(loader)[9][0] == 5
    dataset.labels[9] = 2
    assert values(loader)[9][0] == 7


def test_lasting_workers_see_a_new_item_that_has_the_address_of_the_old_one():
    dataset = Samples(lambda self, index: self.weights[index], weights=np.ones(100).tolist())
    loader = in_workers(dataset, "workers=1")
    assert values(loader)[9] == 1
    dataset.weights[9] = None  # Python gives its memory to the next float
    dataset.weights[9] = float(len(dataset))
    assert values(loader)[9] == 32


def test_lasting_workers_see_new_keys_for_the_same_values():
    labels = {index: index for index in range(100)}
    loader = in_workers(Samples(lambda self, i: self.labels[i], labels=labels), "workers=1")
    assert values(loader)[9] == 9
    labels.clear()
    labels.update({{9: 10, 10: 9}.get(label, label): label for label in range(100)})
    assert values(loader)[9] == 10


def test_lasting_workers_see_a_change_inside_an_array_of_objects():
    rows = np.array([{"label": 0} for _ in range(32)])
    loader = in_workers(Samples(lambda self, i: self.rows[i]["label"], rows=rows), "workers=1")
    assert values(loader)[9] == 0
    rows[9]["label"] = 7
    assert values(loader)[9] == 7


def test_lasting_workers_shuffle_as_the_main_process_does():
    dataset, orders = Samples(lambda _, index: index), []
    for loader in (DataLoader(dataset, 4, shuffle=True), in_workers(dataset, shuffle=True)):
        torch.manual_seed(0)
        orders.append(values(loader, 3))
    assert orders[0] == orders[1]


def test_a_change_within_an_epoch_takes_effect_at_the_very_next_batch():
    dataset = Samples(lambda self, index: index * self.scale, scale=1)
    loader, found = in_workers(dataset), []
    with pytest.warns(UserWarning, match="`dataset.scale` changed within an epoch"):
        for step, batch in enumerate(loader):
            found += batch.tolist()
            dataset.scale = 1 if step < 2 else -1
    assert found == [*range(12), *range(-12, -32, -1)]
    assert values(loader) == list(range(0, -32, -1))


def test_a_change_inside_a_large_array_is_noticed_too(monkeypatch):
    monkeypatch.setattr(guarded, "_THOROUGH_SHARE", float("inf"))
    dataset = Samples(lambda self, index: self.labels[index], labels=np.zeros(100_000))
    batches = iter(in_workers(dataset))
    next(batches)
    dataset.labels[5] = 7
    with pytest.warns(UserWarning, match="`dataset.labels` changed"):
        assert next(batches).tolist() == [0, 7, 0, 0]


def test_a_rare_count_that_the_probe_missed_is_still_kept():
    def make(self, index):
        self.broken += index == 390
        return index

    dataset = Samples(make, 400, broken=0)
    loader = in_workers(dataset)
    with pytest.warns(UserWarning, match="`dataset.broken` changes as samples are fetched"):
        assert values(loader, 2) == list(range(400)) * 2
    assert dataset.broken == 2


def test_a_loader_that_has_workers_keeps_what_they_do():
    def set_up(_):
        get_worker_info().dataset.shift = 100

    def reseed(_):
        get_worker_info().dataset.own.seed(torch.initial_seed())

    shifted = Samples(lambda self, index: index + self.shift, shift=0)
    loader = DataLoader(shifted, 4, num_workers=1, worker_init_fn=set_up)
    assert "worker_init_fn sets `dataset.shift`" in applied(loader, "workers=0")[1]
    assert values(applied(loader)[0]) == list(range(100, 132))
    noisy = Samples(lambda self, _: self.own.random(), own=random.Random(0))
    assert "`dataset.own`" in applied(DataLoader(noisy, 4, num_workers=1))[1]
    assert len(set(values(in_workers(noisy, num_workers=1, worker_init_fn=reseed), 2))) == 64


def test_prefetching_stays_as_it_is_where_the_loop_can_steer_the_workers():
    dataset = Samples(lambda self, _: self.size.value, size=multiprocessing.Value("i", 1))
    data, said = applied(DataLoader(dataset, 4, num_workers=1), "prefetch=8")
    assert (data.prefetch_factor, "`dataset.size`" in said) == (2, True)
    assert in_workers(dataset, "workers=1,prefetch=8").prefetch_factor == 8


def test_a_sampler_that_the_loop_steers_is_not_read_ahead_for_long():
    class Hardest:
        index = 0

        def __iter__(self):
            return (self.index for _ in range(64))

    sampler = Hardest()
    loader = in_workers(Samples(lambda _, index: index), "workers=1", sampler=sampler)
    with pytest.warns(UserWarning, match="`sampler.index` changed"):
        for step, batch in enumerate(loader):
            assert step < 3 or batch[0] == step
            sampler.index = step + 1


def test_streams_are_shared_out_whole_or_refused():
    def noisy(self):
        return (self.own.random() for _ in my_share(range(32)))

    def shuffled_apart(self):
        return iter(my_share(random.sample(range(64), 64)))

    class Counting(IterableDataset):
        epoch = 0

        def __iter__(self):
            yield from my_share(range(self.epoch, self.epoch + 10**6))
            self.epoch += 1

    stream = Stream(noisy, own=random.Random(0))
    assert len(set(values(in_workers(stream, "workers=1"), 2))) == 64
    assert "draws from `dataset.own`" in applied(DataLoader(stream, 4))[1]
    assert "repeats some samples" in applied(DataLoader(Stream(shuffled_apart), 4))[1]
    assert "`dataset.epoch`" in applied(DataLoader(Counting(), 4))[1]
    whole = in_workers(Stream(lambda _: iter(my_share(range(30)))))
    assert sorted(values(whole)) == list(range(30))
