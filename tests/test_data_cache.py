"""`cache` gives what the data set would have given, and decodes each file once."""

import errno
import io
import os
import random
import signal
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from own_data import Own, Tuned, assert_identical, assert_unchanged, epochs, photo, photos
from PIL import Image, ImageDraw, ImageOps, JpegImagePlugin
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, random_split
from torchvision import datasets, transforms
from torchvision.transforms import v2

import hotlap
from hotlap.data.fetching import ahead, contents, decoding, store
from hotlap.data.fetching.shared import Tally
from hotlap.data.fetching.trying import Savings, savings_of
from hotlap.errors import BadInput, Rejected
from hotlap.knobs.loader.cache import DataCache
from hotlap.knobs.recording import Recording
from hotlap.knobs.situation import Situation
from hotlap.results.profile import Phases


@pytest.fixture
def decoded(monkeypatch):
    """How many JPEGs any process has decoded since it was last asked."""

    def load_prepare(image):
        with log.open("a") as file:
            file.write(".")
        original(image)

    def count():
        found = len(log.read_text())
        log.write_text("")
        return found

    original, log = JpegImagePlugin.JpegImageFile.load_prepare, Path("decoded").absolute()
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_prepare", load_prepare)
    log.touch()
    return count


def augmenting(t=transforms):
    return t.Compose([t.Resize(20), t.RandomCrop(16), t.RandomHorizontalFlip(), t.PILToTensor()])


def folder(transform=None, **options):
    photos(**options)
    return datasets.ImageFolder("photos", transform or augmenting())


def small(image):
    return np.array(image.convert("RGB").resize((8, 8)))


def assert_decoded_once(dataset, decoded, tuned=None, **options):
    found = epochs(dataset, tuned or Tuned(cache="on"), **options)
    assert decoded() == len(dataset)
    assert_identical(found, epochs(dataset, **options))


@pytest.mark.parametrize("t", [transforms, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("pipeline", ["per-image", "batched"])
def test_each_file_is_decoded_once_and_augmentation_stays_fresh(decoded, t, pipeline):
    part, tuned = (
        random_split(folder(augmenting(t)), [9, 3])[0],
        Tuned(cache="on", pipeline=pipeline),
    )
    assert_decoded_once(part, decoded, tuned)
    assert tuned.effect("cache").startswith("9 kept in")


def in_with(path):
    with Image.open(path) as image:
        return small(image)


def normalised_in_place(path):
    image = transforms.functional.to_tensor(Image.open(path).resize((8, 8)))
    return image.sub_(0.5)


def drawn_on(path):
    image = Image.open(path).convert("RGB").resize((9, 9))
    ImageDraw.Draw(image).point((random.randrange(9), 3), "red")
    return small(image)


@pytest.mark.parametrize(
    "read",
    [
        *(in_with, normalised_in_place, drawn_on),
        lambda path: np.array(Image.open(str(path))),
        lambda path: small(Image.open(io.BytesIO(path.read_bytes())).convert("L")),
        lambda path: small(ImageOps.exif_transpose(Image.open(path))),
        lambda path: small(transforms.RandomResizedCrop(9)(Image.open(path))),
        lambda path: small(transforms.RandomGrayscale(0.05)(Image.open(path))),
    ],
)
def test_a_users_own_getitem(decoded, read):
    assert_decoded_once(Own(photos(), read), decoded)


def thumbnail(path, is_loaded):
    image = Image.open(path)
    first = small(image) if is_loaded else 0
    image.thumbnail((8, 8))  # decodes at a smaller scale, unless that has happened
    return first, np.array(image), image.format == "JPEG", image.filename == str(path)


def painted_afterwards(path):
    image = Image.open(path).convert("RGB")
    before = image.resize((8, 8))
    image.paste("blue", (0, 0, 20, 20))
    return np.array(before), small(image)


@pytest.mark.parametrize(
    "read",
    [
        lambda path: thumbnail(path, True),
        lambda path: thumbnail(path, False),
        painted_afterwards,
        lambda path: small(Image.open(path).convert("P")),
        lambda path: [np.array(Image.open(path).resize((n, n))) for n in (5, 7)],
        lambda path: small(Image.open(path).resize((np.random.randint(9, 12), 9))),
        lambda path: Image.open(path).convert("L") == Image.open(path).convert("L"),
    ],
)
def test_other_uses_of_an_image_get_the_real_one(read):
    assert_unchanged(Own(photos(6), read), Tuned(cache="on"), count=4)


def test_a_private_generator_and_set_epoch_are_followed(decoded):
    def run(tuned):
        def read(path):
            image = Image.open(path).resize((20 + min(epoch[0], 1), 20))
            return small(image.crop((own.random() * 9, own.random() * 9, 18, 18)))

        own, epoch = random.Random(0), [0]
        dataset = Own(paths, read)
        found = epochs(dataset, tuned, 4, before=lambda number: epoch.insert(0, number))
        decoded()
        return found, epochs(dataset, tuned, 1), decoded()

    paths = photos()
    (*found, decodings), (*expected, _) = run(Tuned(cache="on")), run(None)
    assert_identical(found, expected)
    assert decodings == 0  # it has learnt where the fixed part ends


@pytest.mark.parametrize("are_old", [False, True])
def test_changed_files_labels_and_transforms_are_followed(monkeypatch, are_old):
    if are_old:  # whose bytes aren't read again
        monkeypatch.setattr(contents, "_SETTLED_NANOSECONDS", 0)

    def run(tuned):
        def change(epoch):
            if epoch == 1:
                path = Path(dataset.samples[0][0])
                before = path.stat()
                while path.stat().st_ctime_ns == before.st_ctime_ns:
                    photo(path, 99)  # as long as before, and as old
                    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
                dataset.samples[1] = (dataset.samples[2][0], 7)
            if epoch == 2:
                dataset.transform.transforms[0].interpolation = transforms.InterpolationMode.NEAREST
            if epoch == 3:
                dataset.transform.transforms[0] = transforms.Resize(24)

        dataset = folder(kind="bmp")
        return epochs(dataset, tuned, 5, before=change)

    assert_identical(run(Tuned(cache="on")), run(None))


def test_broken_files_raise_where_they_did():
    def read(path):
        try:
            image = Image.open(path).convert("RGB")
        except OSError as error:
            return np.full((8, 8, 3), len(str(error)), np.uint8)
        return small(image)

    paths = photos(5)
    paths[0].write_bytes(paths[0].read_bytes()[:900])
    paths[1].write_text("no image")
    paths[2].unlink()
    assert_unchanged(Own(paths, read), Tuned(cache="on"))


class Named(Own):
    """It holds only a part of each path, in rows, and inside another data set."""

    def __init__(self, paths):
        self.inner = Own([{"label": "cat", "id": path.stem} for path in paths], None)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        name = self.inner.paths[index]["id"]
        return small(Image.open(f"flat/{name}.jpg"))


def of_two_sizes():
    return [photo(f"flat/{n:03}.jpg", n, (40, 30 + 4 * (n % 3 == 0))) for n in range(12)]


@pytest.fixture
def decoders(monkeypatch):
    """Two threads decode ahead. It lists the thread that decoded each JPEG."""
    found, original = [], JpegImagePlugin.JpegImageFile.load_prepare

    def load_prepare(image):
        found.append(threading.current_thread())
        original(image)

    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_prepare", load_prepare)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(ahead, "_FEWEST_PIXELS", 0)
    return found


@pytest.mark.parametrize(
    "make",
    [
        lambda: random_split(folder(), [12, 0])[0],
        lambda: Named(of_two_sizes()),
        lambda: Own(of_two_sizes(), lambda path: augmenting()(Image.open(path).convert("RGB"))),
        lambda: Own(photos(), drawn_on),
    ],
)
def test_other_threads_decode_the_rest_of_a_batch(decoders, make):
    dataset, before = make(), threading.active_count()
    found = epochs(dataset, Tuned(cache="on"), batch_size=6)
    assert (len(decoders), decoders.count(threading.main_thread())) == (12, 3)
    assert threading.active_count() == before
    assert_identical(found, epochs(dataset, batch_size=6))


def test_wrong_guesses_at_the_next_files_and_calls_change_nothing(decoders):
    def read(path):
        path = path if int(path.stem) % 4 else paths[1]
        if int(path.stem) == 5:  # after a thread may have read it
            photo(path, random.randrange(99))
        try:
            return small(Image.open(path).convert("RGB").resize((9 + int(path.stem) % 2, 9)))
        except OSError:
            return np.zeros((8, 8, 3), np.uint8)

    paths = photos()
    paths[3].write_bytes(paths[3].read_bytes()[:900])
    paths[6].unlink()
    assert_unchanged(Own(paths, read), Tuned(cache="on"))
    assert_unchanged(Own(paths[8:], partial(thumbnail, is_loaded=False)), Tuned(cache="on"))
    assert len(set(decoders)) > 1


@pytest.mark.parametrize("random_stage", ["rare", "private"])
def test_randomness_that_a_few_samples_would_not_show(random_stage):
    def read(path):
        image = Image.open(path).convert("RGB")
        draw = random.random() if random_stage == "rare" else next(draws)
        return small(image.convert("L") if draw < 0.05 else image)

    found = []
    for tuned in (Tuned(cache="on"), None):
        draws = iter(np.random.default_rng(0).random(240))
        found.append(epochs(Own(photos(), read), tuned, count=20))
    assert_identical(*found)


def test_workers_share_one_cache(decoded):
    assert_decoded_once(folder(), decoded, num_workers=2, count=2)


def test_it_works_with_the_workers_knob(decoded):
    dataset = folder(transforms.Compose([transforms.Resize(9), transforms.ToTensor()]))
    tuned = Tuned(cache="on", pipeline="batched", workers=2)
    assert_unchanged(dataset, tuned, count=2)
    assert (tuned.effect("workers"), tuned.said) == ("2 processes", [])
    assert tuned.effect("cache").startswith("12 kept")


def test_each_ranks_share_stays_the_same():
    dataset = folder()
    for rank in range(2):
        sampler = DistributedSampler(dataset, 2, rank)
        tuned = Tuned(cache="on", pipeline="batched")
        assert_unchanged(dataset, tuned, sampler=sampler, before=sampler.set_epoch)


@pytest.mark.parametrize("value", ["on", "memory"])
def test_ten_times_the_limit_stays_within_it(decoded, monkeypatch, value):
    monkeypatch.setenv("HOTLAP_CACHE_MIB", "0.02")
    monkeypatch.setattr(contents, "_SETTLED_NANOSECONDS", 0 if value == "on" else 10**12)
    monkeypatch.setattr(store, "_FAIR_TRIAL", 10**6)
    dataset = folder(transforms.PILToTensor(), count=22, size=(60, 55))
    found = epochs(dataset, tuned := Tuned(cache=value), count=2)
    assert decoded() == (22 if value == "on" else 43)
    assert_identical(found, epochs(dataset, count=2))
    in_memory = tuned.knob("cache")._cache.store._files[0]
    assert 0 < os.fstat(in_memory.descriptor).st_size < 0.02 * 2**20
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).glob("hotlap/tmp*"))


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("HOTLAP_CACHE_MIB", "lots")
    with pytest.raises(BadInput, match="HOTLAP_CACHE_MIB"):
        epochs(folder(), Tuned(cache="on"))


def test_a_full_disk_is_said_once_and_changes_nothing(monkeypatch):
    def write(descriptor, data, offset):
        if offset > 5000:
            original(descriptor, data[:100], offset)
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(descriptor, data, offset)

    original = os.pwrite
    monkeypatch.setattr(os, "pwrite", write)
    monkeypatch.setenv("HOTLAP_CACHE_MIB", "0")
    assert_unchanged(folder(), tuned := Tuned(cache="on"))
    assert len(tuned.said) == 1 and "No space left" in tuned.said[0]


def test_a_writer_that_is_killed_leaves_no_record_and_no_lock():
    def die(descriptor, data, offset):
        original(descriptor, data[:-3], offset)
        os.kill(os.getpid(), signal.SIGKILL)

    kept, original = store.Store(2**20, None, Tally()), os.pwrite
    if not (child := os.fork()):
        os.pwrite = die
        kept.put(b"a" * 20, b"first record", 1)
    os.waitpid(child, 0)
    kept.put(b"b" * 20, b"second", 1)
    assert (kept.get(b"a" * 20), kept.get(b"b" * 20)) == (None, b"second")


def test_a_disk_that_is_slower_than_computing_is_given_up(tmp_path):
    kept = store.Store(0, tmp_path, Tally())
    kept.put(b"a" * 20, b"cheap", cost=0)
    assert {kept.get(b"a" * 20) for _ in range(100)} == {b"cheap", None}
    assert kept.is_full and "slower" in kept.tally.problem


def test_the_check_fails_for_a_cache_that_gives_other_pixels(monkeypatch):
    epochs(folder(), tuned := Tuned(cache="on"), count=1)
    assert "identical from the cache" in tuned.knob("cache").check()
    packed = decoding._Record.packed
    monkeypatch.setattr(
        decoding._Record, "packed", lambda record: packed(record)[:-900] + bytes(900)
    )
    with pytest.raises(Rejected, match="cached samples differ"):
        tuned.knob("cache").check()


def test_texts_are_tokenized_once_until_the_tokenizer_changes(monkeypatch):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

    def run(tuned):
        def read(text):
            found = tokenizer(text, padding="max_length", max_length=6, return_tensors="pt")
            found["input_ids"] += 1
            words = [-1 if word is None else word for word in found.word_ids()]
            return dict(found), words, tokenizer.encode(text)[0]

        def change(epoch):
            counts.append(len(calls))
            if epoch == 2:
                tokenizer.padding_side = "left"
            if epoch == 3:
                tokenizer.add_tokens(["dog"])
            if epoch == 4:
                tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()

        backend = Tokenizer(models.WordLevel({"?": 0, "_": 1, "a": 2, "cat": 3}, "?"))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer = kind(tokenizer_object=backend, pad_token="_", unk_token="?")
        return epochs(Own(["a cat", "A dog", "cat cat a"], read), tuned, 5, before=change)

    kind, calls, counts = transformers.PreTrainedTokenizerFast, [], []
    original = kind.set_truncation_and_padding
    monkeypatch.setattr(
        kind, "set_truncation_and_padding", lambda *a, **k: calls.append(original(*a, **k))
    )
    assert_identical(run(Tuned(cache="on")), run(None))
    assert counts[:5] == [0, 6, 6, 12, 18]


def test_nothing_to_gain_is_no_opportunity():
    assert not any(savings_of(DataLoader(Own(range(9), torch.tensor), batch_size=3)))


SCRIPT = """
import torch
from torchvision import datasets, transforms as T

transform = T.Compose([T.Resize(12), T.RandomCrop(8), T.ToTensor()])
loader = torch.utils.data.DataLoader(datasets.ImageFolder("photos", transform), 4, shuffle=True)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(100_000):
    for images, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
"""


def test_compare_checks_both_knobs_in_a_script():
    photos()
    Path("train.py").write_text(SCRIPT)
    (row,) = tiny.compare("train.py", "cache=on,pipeline=batched").variants
    assert "identical from the cache" in row.check and "identical in a batch" in row.check
    assert "the same samples and labels" in row.check and "other random draws" not in row.check


def test_a_workload_keeps_its_data_sets_attributes(decoded):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 2))
    data = hotlap.apply("cache=on", hotlap.Workload(model, DataLoader(folder(), 4))).data
    assert [len(list(data)) for _ in range(2)] == [3, 3] and decoded() == 12
    assert data.dataset.classes == ["0", "1"]


def test_the_opportunity_follows_the_share_of_loading():
    def gains(data):
        recording = Recording(phases=Phases(data=data, forward=1 - data))
        situation = Situation(mode="train", recording=recording, savings=Savings(cache=0.5))
        return [each.gain for each in DataCache.opportunities(situation)]

    assert (gains(0.8), gains(0.01)) == ([pytest.approx(1 / (1 - 0.9 * 0.4))], [])
