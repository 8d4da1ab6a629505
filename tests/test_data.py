"""Data as people keep it."""

import hashlib
import io
import os
import pickle
import tarfile
import threading
import time
import unicodedata
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from test_workloads import Touches

import hotlap
from hotlap import BadInput, HotlapError
from hotlap.basics.files import cache_folder
from hotlap.data import batched, downloads
from hotlap.data.recognize import locate, read_data
from hotlap.errors import Rejected

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3072), dtype=np.uint8)


def read(path, image_size=None, seed=0):
    return read_data(path, image_size, seed)


def write_cifar(folder, classes=10, binary=False):
    folder.mkdir(parents=True)
    ten = classes == 10
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if ten else ["train", "test"]
    labels = [3, classes - 1]
    for name in names:
        if binary:
            columns = [labels, PIXELS] if ten else [[1, 2], labels, PIXELS]
            np.column_stack(columns).astype(np.uint8).tofile(folder / f"{name}.bin")
        else:
            content = {b"data": PIXELS, b"labels" if ten else b"fine_labels": labels}
            (folder / name).write_bytes(pickle.dumps(content))
    return folder


def packed(folder, name="cifar.tar.gz"):
    with tarfile.open(name, "w:gz") as tar:
        tar.add(folder, folder.name)
    return Path(name)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_from_its_folder_its_parent_or_its_archive(classes, binary):
    folder = write_cifar(Path("parent/batches"), classes, binary)
    for path in (folder, folder.parent, packed(folder)):
        data = read(path)
        assert (len(data.classes), data.held_out.labels.tolist()) == (classes, [3, classes - 1])
        assert data.held_out.images[1, 0, 1].tolist() == PIXELS[1, [1, 1025, 2049]].tolist()
    (broken,) = folder.glob("test*")
    broken.write_bytes(broken.read_bytes()[:-100])
    with pytest.raises(BadInput, match=f"{broken.name} is truncated"):
        read(folder)


def test_no_code_from_a_data_file_is_run():
    (write_cifar(Path("data")) / "test_batch").write_bytes(pickle.dumps(Touches()))
    with pytest.raises(BadInput, match="test_batch"):
        read("data")
    assert not Path("touched").exists()


def test_a_truncated_archive_is_named_and_leaves_nothing():
    archive = packed(write_cifar(Path("batches")), "cut.tar.gz")
    archive.write_bytes(archive.read_bytes()[:3000])
    for _ in range(2):
        with pytest.raises(BadInput, match=r"cut\.tar\.gz is truncated"):
            read(archive)


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "{here}/escaped"])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile("bad.zip", "w") as archive:
        archive.writestr(name.format(here=tmp_path), b"x")
    with pytest.raises(BadInput, match="leaves its folder"):
        read("bad.zip")
    assert not [*tmp_path.rglob("escaped"), *cache_folder().rglob("escaped")]


def test_a_link_in_an_archive_is_not_followed(tmp_path):
    link, file = tarfile.TarInfo("link"), tarfile.TarInfo("link/escaped")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open("bad.tar", "w") as tar:
        tar.addfile(link)
        tar.addfile(file, io.BytesIO())
    assert not (locate("bad.tar") / "link").is_symlink()
    assert not (tmp_path / "escaped").exists()


def save(path, colour=(200, 0, 0), size=(8, 8), mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).convert(mode).save(path)


def test_ordinary_folders_just_work():
    accented = "café 猫"
    for name, mode in [("a.PNG", "RGBA"), ("b.JPG", "CMYK"), ("c.gif", "P"), ("ü/d.jpeg", "RGB")]:
        save(f"set/Train/{accented}/{name}", (204, 0, 0), (8 + len(name), 8), mode)
    save("set/Train/grey/a.png", (90, 90, 90), (16, 40), "L")
    Image.fromarray(np.full((8, 8), 90 * 256, np.uint16)).save("set/Train/grey/deep.png")
    save(f"set/valid/{unicodedata.normalize('NFD', accented)}/a.png")
    save("set/test/unlabelled.png")
    for junk in (".DS_Store", "grey/Thumbs.db", "grey/._a.png", ".ipynb_checkpoints/a.png"):
        Path("set/Train", junk).parent.mkdir(exist_ok=True)
        Path("set/Train", junk).write_text("junk")
    for path in ("set", "."):
        data = read(path)
        assert data.classes == [accented, "grey"]
        assert (data.train.labels.tolist(), data.held_out.labels.tolist()) == (
            [0] * 4 + [1] * 2,
            [0],
        )
        colours = np.stack([data.train.images[index].mean((0, 1)) for index in range(6)])
        assert colours == pytest.approx(np.array([[204, 0, 0]] * 4 + [[90] * 3] * 2), abs=4)


def one_folder(per_class=20):
    rng = np.random.default_rng(0)
    for name in "ab":
        Path("set", name).mkdir(parents=True)
        for index in range(per_class):
            Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(
                f"set/{name}/{index}.png"
            )
    return "set"


def test_one_folder_is_split_by_seed_with_every_class_on_both_sides():
    first, again, other = (
        read(path, seed=seed) for path, seed in [(one_folder(), 0), ("set", 0), ("set", 1)]
    )
    assert first.held_out.labels.tolist() == [0, 0, 1, 1]
    assert len({*first.train.images.paths, *first.held_out.images.paths}) == 40
    assert first.held_out.images.paths == again.held_out.images.paths != other.held_out.images.paths
    assert first.subset(6, 0).train.labels.tolist() == [0, 0, 0, 1, 1, 1]


def test_tiny_imagenets_published_layout():
    for name, shade in (("n01", 10), ("n02", 250)):
        save(f"tiny/train/{name}/images/{name}_0.JPEG", (shade,) * 3)
        Path(f"tiny/train/{name}/{name}_boxes.txt").touch()
        save(f"tiny/val/images/val_{shade}.JPEG", (shade,) * 3, mode="L")
    save("tiny/test/images/test_0.JPEG")
    Path("tiny/val/val_annotations.txt").write_text(
        "val_250.JPEG\tn02\t0\t0\nval_10.JPEG\tn01\t0\t0\n"
    )
    held_out = read("tiny").held_out
    assert {int(held_out.labels[i]): held_out.images[i][0, 0, 0] for i in range(2)} == {
        0: 10,
        1: 250,
    }


@pytest.mark.parametrize("recipe", ["", "workers=1", "pipeline=batched"])
def test_a_broken_image_is_named(recipe):
    broken = Path(one_folder(), "b", "13.png")
    broken.write_bytes(broken.read_bytes()[:200])
    with pytest.raises(BadInput, match=r"^the image .*13\.png is broken"):
        hotlap.train(hotlap.load_workload("resnet20", data="set"), recipe=recipe, progress=False)


GREY = np.arange(20 * 6 * 6).reshape(20, 6, 6).astype(np.uint8)
LABELS = np.arange(20) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"x_train": GREY, "y_train": LABELS[:, None], "x_test": GREY[:2], "y_test": LABELS[:2]},
        {
            "train_images": GREY[:, None] / 255,
            "train_labels": np.eye(2)[LABELS],
            "val_images": GREY,
            "val_labels": LABELS,
        },
        {"images": np.stack([GREY] * 3, -1), "labels": np.array(["cat", "dog"])[LABELS]},
    ],
)
def test_npz_files(arrays):
    np.savez("set.npz", **arrays)
    data = read("set.npz")
    assert len(data.classes) == 2
    for image, label in zip(data.train.images, data.train.labels, strict=True):
        (index,) = np.flatnonzero((image[..., 2] == GREY).all((1, 2)))
        assert label == LABELS[index]


def test_an_npz_of_something_else_lists_what_it_has():
    np.savez("set.npz", weights=GREY)
    with pytest.raises(BadInput, match="It has: weights"):
        read("set.npz")


def test_downloads_are_checked_cached_and_explained_when_they_fail(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    archive, seen = packed(write_cifar(Path("batches"))), []
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    url = f"http://127.0.0.1:{server.server_port}/{archive}"
    source = downloads.Source(url, hashlib.md5(archive.read_bytes()).hexdigest())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        monkeypatch.setattr(downloads, "SOURCES", {"cifar10": source._replace(md5="0")})
        with pytest.raises(HotlapError, match="wrong checksum"):
            locate("cifar10")
        downloads.SOURCES["cifar10"] = source
        locate("CIFAR-10", lambda *progress: seen.append(progress))
    finally:
        server.shutdown()
        server.server_close()
    assert ("Downloading cifar.tar.gz", archive.stat().st_size, archive.stat().st_size) in seen
    assert len(read("cifar10").train.labels) == 10
    cached = cache_folder() / "downloads" / archive.name
    cached.unlink()
    with pytest.raises(HotlapError, match=f"put it at {cached}"):
        locate("cifar10")


def test_the_real_layouts_agree(unpacked):
    def summary(name):
        split = read(unpacked / name).held_out
        sums = [int(split.images[index].sum(dtype=np.int64)) for index in range(len(split.labels))]
        return sorted(zip(split.labels.tolist(), sums, strict=True))

    assert (
        summary("cifar-10-batches-py") == summary("cifar-10-batches-bin") == summary("cifar10-png")
    )
    assert summary("cifar-100-python") == summary("cifar-100-binary") == summary("cifar100-png")
    tiny_imagenet = read(unpacked / "tiny-imagenet-200")
    assert (tiny_imagenet.train.images.shape, len(tiny_imagenet.classes)) == ((3000, 64, 64, 3), 20)
    assert len(summary("tiny-imagenet-200")) == 1000


def both_pipelines(**options):
    workloads = (hotlap.load_workload("resnet20", device="cpu", **options) for _ in range(2))
    mode = options.get("mode", "train")
    return [
        hotlap.apply({"pipeline": name}, w, mode=mode)
        for name, w in zip(("per-image", "batched"), workloads, strict=True)
    ]


@pytest.mark.parametrize(("size", "levels"), [(None, 0.01), (40, 1.01), (12, 1.01)])
def test_the_batched_pipeline_is_equal_without_augmentation(size, levels):
    plain, fast = both_pipelines(
        mode="infer", data=one_folder(), image_size=size, normalize="none", batch_size=8
    )
    for expected, batch in zip(plain.data, fast.data, strict=True):
        torch.testing.assert_close(batch, expected, rtol=0, atol=levels / 255)
        assert batch[0].is_contiguous()


def test_the_batched_pipeline_draws_each_crop_and_flip_equally_often():
    from scipy.stats import chisquare

    plain, fast = (
        each.data.dataset for each in both_pipelines(data=one_folder(), normalize="none")
    )
    theirs = (255 * torch.stack([plain[0][0] for _ in range(1500)])).round().unique(dim=0)
    ours, counts = (
        (255 * fast.__getitems__([0] * 5000)[0]).round().unique(dim=0, return_counts=True)
    )
    assert len(ours) == 2 * 5 * 5
    assert torch.equal(ours, theirs)
    assert chisquare(counts).pvalue > 1e-4


def test_the_decoded_cache_follows_the_files_and_is_optional(monkeypatch):
    def first_image():
        return read("set").train.images.decoded()[0]

    one_folder()
    assert isinstance(first_image(), np.memmap)
    save(read("set").train.images.paths[0], (7, 7, 7), (16, 16))
    assert (first_image() == 7).all()
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", "file")
    assert (first_image() == 7).all()


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_file_that_is_replaced_by_one_of_the_same_size_and_date_is_read_again(is_packed):
    for shade in (1, 2):
        files = [Path("set", name, f"{n}.bmp") for name in "ab" for n in range(2)]
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), shade).save(file)
        with tarfile.open("set.tar", "w") as tar:
            tar.add("set")
        for file in (*files, "set.tar"):
            os.utime(file, (0, 0))  # as `cp -p` and `tar x` set it
        assert (read("set.tar" if is_packed else "set").train.images.decoded() == shade).all()
        time.sleep(0.05)  # a file's times are coarse


def test_the_pipelines_check_passes_it_and_catches_a_missing_augmentation(monkeypatch):
    workload = hotlap.load_workload("resnet20", data=one_folder(), batch_size=4, device="cpu")
    (row,) = tiny.compare(workload, "pipeline=batched,workers=1").variants
    assert (row.risk, "alike with it" in row.check) == ("same distribution", True)
    (knob,) = hotlap.apply("pipeline=batched", workload)._runner.settings.knobs
    monkeypatch.setattr(batched, "_cropped_and_flipped", lambda images: images)
    with pytest.raises(Rejected, match="other statistics"):
        knob.check()
    with pytest.raises(BadInput, match="needs a DataLoader"):
        hotlap.apply("pipeline=batched", hotlap.Workload(tiny.mlp(), tiny.vectors()[:8]))
