"""Properties of the file formats, the data readers and the statistics, on seeded inputs."""

import io
import json
import math
import operator
import tempfile
import tomllib
from contextlib import redirect_stderr, redirect_stdout
from functools import reduce
from pathlib import Path

import data_writers
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from scipy import stats as scipy_stats

from hotlap import BadInput, HotlapError, recipe
from hotlap.cli import main
from hotlap.data.recognize import locate, read_data
from hotlap.knobs.registry import resolve
from hotlap.report.drawing import png
from hotlap.stats.latency import percentile
from hotlap.stats.speedup import estimate, log_ratios, standard_error, variance
from hotlap.studies.keys import KEYS_OF_RUN
from hotlap.studies.reading import SHIPPED, read_study

# Even without a database, hypothesis keeps caches in a folder, by default in the checkout.
_HOME = tempfile.TemporaryDirectory(prefix="hypothesis-")
set_hypothesis_home_dir(_HOME.name)

one_of = st.sampled_from


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def written(files):
    """A new folder with these files, since all the examples of a test share its own."""
    folder = Path(tempfile.mkdtemp(dir="."))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def file_of(name, content):
    return written({name: content}) / name


# Recipes

KNOBS = {
    "threads": st.integers(1, 512),
    "workers": st.integers(0, 64),
    "channels_last": one_of(["on", "off"]),
    "fused_optimizer": one_of(["on", "off"]),
    "compile": one_of(["off", "on", "reduce-overhead", "max-autotune-no-cudagraphs"]),
    "pipeline": one_of(["per-image", "batched"]),
    "amp": one_of(["off", "bf16", "fp16"]),
    "device": one_of(["cpu", "cuda", "cuda:1"]),
}
RECIPES = st.fixed_dictionaries({}, optional=KNOBS)
CASES = one_of([str.lower, str.upper, str.title])
ENCODINGS = [("", "utf-8"), *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be"))]


def respelled(draw, word):
    joint = draw(one_of("-_"))
    return draw(CASES)(word.replace("-", joint).replace("_", joint))


def respelled_value(draw, value):
    if value in ("on", "off"):
        value = draw(one_of([value, value == "on", "true" if value == "on" else "false"]))
    return respelled(draw, value) if isinstance(value, str) else value


def respelled_recipe(draw, plain):
    return {respelled(draw, name): respelled_value(draw, value) for name, value in plain.items()}


def as_text(pairs, space=""):
    return f",{space}".join(f"{name}{space}={space}{value}" for name, value in pairs.items())


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(toml_lines(value)) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def toml_lines(table):
    return [f"{toml(key)} = {toml(value)}" for key, value in table.items()]


def as_saved(draw, lines):
    mark, encoding = draw(one_of(ENCODINGS))
    return (mark + draw(one_of(["\n", "\r\n"])).join(lines)).encode(encoding)


@seeded(40)
@given(RECIPES, st.data())
def test_a_recipe_is_the_same_however_it_is_spelled(plain, data):
    spelled = respelled_recipe(data.draw, plain)
    text = as_text(spelled, data.draw(one_of(["", " "]))) or data.draw(CASES)("baseline")
    file = file_of("recipe.toml", as_saved(data.draw, ["# réglé", *toml_lines(spelled)]))
    for source in (spelled, text, file, str(file), str(file.parent)):
        assert list(resolve(source).items()) == list(plain.items())


@seeded(25)
@given(RECIPES, one_of(["train", "infer"]), st.data())
def test_a_written_recipe_comes_back_with_its_mode(plain, mode, data):
    text = recipe.to_toml(plain, mode)
    assert tomllib.loads(text) == resolve(recipe.label(plain)) == plain
    back = resolve(file_of("recipe.toml", as_saved(data.draw, text.splitlines())))
    assert (back, back.mode) == (plain, mode)


AWKWARD = [
    *("", " ", "~", "~no-such-user/a.toml", "~a.py:f", "a\0b/c.toml", "x" * 300 + ".toml"),
    *("9" * 5000, "cuda:01", "cuda:" + "9" * 12, "²", "-1", "nan", "1e999", "%", "=", ","),
]
WORDS = one_of(AWKWARD) | st.text(max_size=8)
VALUES = st.recursive(
    WORDS | st.integers() | st.floats() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(one_of([*KNOBS]), inner),
    max_leaves=3,
)
UNPARSABLE = [b"a = " + b"[" * 2000, b"threads = " + b"9" * 5000, b"\xff\xfea", b"a = 1\r\n\0"]


def refusal_of(read, source):
    """The message, or None if it was read. Any other exception fails the test."""
    try:
        read(source)
    except BadInput as error:
        return str(error)
    return None


def check_recipe(source):
    if refusal_of(resolve, source) is None:
        found = resolve(source)
        assert resolve(recipe.label(found)) == found


@pytest.mark.parametrize("knob", ["", "threads=", "device=", "amp="])
def test_awkward_words_give_a_recipe_or_a_refusal(knob):
    for word in AWKWARD:
        check_recipe(knob + word)


@seeded(100)
@given(st.dictionaries(one_of([*KNOBS]) | WORDS, VALUES, max_size=2), st.text())
def test_anything_gives_a_recipe_or_a_refusal(pairs, text):
    file = file_of("recipe.toml", "\n".join(toml_lines(pairs)).encode())
    for source in (pairs, as_text(pairs), text, file):
        check_recipe(source)


@seeded(40)
@given(st.binary(max_size=30) | st.text("ab=[]{}\"'.,\\\n\r 1").map(str.encode))
@example(UNPARSABLE[0])
@example(UNPARSABLE[1])
@example(UNPARSABLE[2])
@example(UNPARSABLE[3])
def test_a_file_of_any_bytes_is_refused_by_name(content):
    file = file_of("any.toml", b"mistake = 1\n" * (content not in UNPARSABLE) + content)
    assert str(file) in refusal_of(resolve, file)
    assert str(file) in refusal_of(read_study, file)


# Studies

SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "target": one_of(["resnet20", "resnet20-plain"]),
        "data": one_of(["cifar10", "tiny-imagenet", "generated"]),
        "batch_size": st.integers(1, 4096),
        "weight_decay": st.floats(0, 1),
        "freeze_backbone": st.booleans(),
        "optimizer": one_of(["adam", "adamw", "sgd"]),
        "input_shape": st.lists(st.integers(1, 99), min_size=1, max_size=3),
        "set": st.fixed_dictionaries({"channels_last": KNOBS["channels_last"]}),
    },
)


def respelled_settings(draw, plain):
    def spelled(value):
        if isinstance(value, dict):
            return draw(one_of([dict, as_text]))(respelled_recipe(draw, value))
        if isinstance(value, bool):
            value = "on" if value else "off"
        return respelled_value(draw, value)

    return {respelled(draw, key): spelled(value) for key, value in plain.items()}


@seeded(30)
@given(
    SETTINGS,
    st.lists(st.tuples(one_of([*KEYS_OF_RUN]), SETTINGS), min_size=1, max_size=2),
    one_of(["quick", "without_gpu", "without_bf16"]),
    SETTINGS,
    st.data(),
)
def test_a_study_is_the_same_however_it_is_spelled(top, steps, condition, overlay, data):
    draw = data.draw
    lines = toml_lines(respelled_settings(draw, top))
    lines += [f"[{respelled(draw, condition)}]", *toml_lines(respelled_settings(draw, overlay))]
    header = f"[[{draw(CASES)('step')}]]"
    for number, (run, own) in enumerate(steps):
        lines += [header, f'name = "Étape {number}"']
        lines += toml_lines(respelled_settings(draw, {"run": run, **own}))
    study = read_study(file_of("study.toml", as_saved(draw, lines)))
    assert (study.layers.always, study.layers.overlays[condition]) == (top, overlay)
    assert [(step.name, step.run, step.layers.always) for step in study.steps] == [
        (f"Étape {number}", run, own) for number, (run, own) in enumerate(steps)
    ]


def check_study(content):
    file = file_of("study.toml", "\n".join(toml_lines(content)).encode())
    message = refusal_of(read_study, file)
    assert message is None or message.startswith(f"{file}: ")
    return message


@pytest.mark.parametrize("key", ["target", "data", "weights", "set", "device", "seed", "sweep"])
def test_awkward_words_give_a_study_or_a_refusal(key):
    for word in AWKWARD:
        check_study({key: word, "step": [{"run": "compare"}]})


@seeded(20)
@given(st.lists(st.floats(0.1, 1), min_size=6, max_size=6), st.integers(0, 5), st.floats())
@example([0.5] * 6, 0, math.nan)
@example([0.5] * 6, 4, math.inf)
def test_only_a_normalization_that_gives_numbers_is_taken(figures, place, figure):
    figures = [*figures[:place], figure, *figures[place + 1 :]]
    usable = math.isfinite(figure) and (place < 3 or figure > 0)
    assert (check_study({"normalize": figures, "step": [{"run": "train"}]}) is None) == usable


def places(content, path=()):
    """The path to each value. A list's first and last items stand for the others."""
    if isinstance(content, dict):
        keys = list(content)
    else:
        keys = sorted({0, len(content) - 1}) if content and isinstance(content, list) else []
    for key in keys:
        yield (*path, key)
        yield from places(content[key], (*path, key))


DROPPED = "(dropped)"


def changed(content, path, value):
    content = json.loads(json.dumps(content))
    parent = reduce(operator.getitem, path[:-1], content)
    if value == DROPPED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return content


STUDIES = [tomllib.loads(file.read_text("utf-8")) for file in sorted(SHIPPED.glob("*.toml"))]


@seeded(80)
@given(st.data(), st.just(DROPPED) | VALUES)
def test_a_changed_study_is_read_or_refused(data, value):
    content = STUDIES[data.draw(st.integers(0, len(STUDIES) - 1))]
    check_study(changed(content, data.draw(one_of(list(places(content)))), value))


# Results

STORED = Path(__file__).parent / "formats" / "1"
RESULTS = {run.name: json.loads((run / "result.json").read_text()) for run in STORED.iterdir()}


def faults(value):
    """Mostly of the value's own type, as those get past the schema."""
    if isinstance(value, bool):
        return [not value, DROPPED]
    if isinstance(value, int | float):
        return [0, -1, -value, 10**18, 1e-300, 1e300, None, math.nan, DROPPED]
    if isinstance(value, str):
        return ["", "two\nlines <b>[/]", 1, DROPPED]
    return [0, 1.5, "text"] if value is None else [type(value)(), None, DROPPED]


def shown_or_refused(*arguments):
    error = io.StringIO()
    with redirect_stdout(io.StringIO()), redirect_stderr(error):
        code = main(list(map(str, arguments)))
    if code:
        assert code == 2
        assert "result.json" in error.getvalue() or "a study holds" in error.getvalue()
    return not code


def check_result(kind, content):
    run = written({"result.json": content})
    if shown_or_refused("report", run):
        assert "</html>" in (run / "report.html").read_text("utf-8")
    else:
        assert [path.name for path in run.iterdir()] == ["result.json"]
    if shown_or_refused("diff", STORED / kind, run, "--out", run / "diff"):
        assert "</html>" in (run / "diff/report.html").read_text("utf-8")
    else:
        assert not (run / "diff").exists()


@pytest.fixture
def each_chart_painted_once(monkeypatch):
    """Painting takes most of a report's time, and most faults leave most charts as they were."""
    paint, painted = png.to_png, {}

    def once(chart, source):
        if (key := repr(chart)) not in painted:
            painted[key] = paint(chart, source)
        return painted[key]

    monkeypatch.setattr(png, "to_png", once)


@pytest.mark.usefixtures("each_chart_painted_once")
@pytest.mark.parametrize("kind", sorted(RESULTS))
@seeded(15)
@given(data=st.data())
def test_a_changed_result_is_drawn_or_refused(kind, data):
    content = RESULTS[kind]
    path = data.draw(one_of(list(places(content))))
    value = data.draw(one_of(faults(reduce(operator.getitem, path, content))))
    check_result(kind, json.dumps(changed(content, path, value)).encode())


@seeded(20)
@given(one_of(sorted(RESULTS)), st.floats(0, 1, exclude_max=True))
def test_a_truncated_result_is_refused(kind, share):
    content = (STORED / kind / "result.json").read_bytes().rstrip()
    run = written({"result.json": content[: int(share * len(content))]})
    assert not shown_or_refused("report", run)
    assert not shown_or_refused("diff", run, STORED / kind)


# Data

GENERATORS = st.integers(0, 2**32).map(np.random.default_rng)


def noise(rng, *shape):
    return rng.integers(0, 256, shape, dtype=np.uint8)


def centre_as_rgb(image):
    height, width, channels = image.shape
    side = min(height, width)
    square = image[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
    return square[..., [0, 0, 0] if channels == 1 else [0, 1, 2]]


def samples_in(path):
    """The (class, pixels) of the training samples, and those of the held-out ones."""
    data = read_data(path, None, 0)
    return [
        [(data.classes[label], split.images[i].tobytes()) for i, label in enumerate(split.labels)]
        for split in (data.train, data.held_out)
    ]


def samples_of(images, labels):
    pairs = zip(images, labels, strict=True)
    return [(str(label), centre_as_rgb(image).tobytes()) for image, label in pairs]


@seeded(20)
@given(one_of([10, 100]), one_of([None, 2, 4, 5]), GENERATORS)
def test_cifar_comes_back_exactly_and_a_cut_file_is_named(classes, protocol, rng):
    files, batches = {}, []
    for name in data_writers.CIFAR_FILES[classes]:
        images = noise(rng, rng.integers(1, 4), 32, 32, 3)
        labels = rng.integers(classes, size=len(images)).tolist()
        content = data_writers.cifar_batch(images, labels, classes, protocol)
        files[name + ("" if protocol else ".bin")] = content
        batches.append(samples_of(images, labels))
    assert samples_in(written(files)) == [reduce(operator.add, batches[:-1]), batches[-1]]
    name = rng.choice(list(files))
    # The binary layout has no count, so a cut between two records can't be noticed.
    cut = written(files | {name: files[name][: -rng.integers(1, 3073)]})
    with pytest.raises(BadInput, match=f"{name} is truncated"):
        samples_in(cut)


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


PIXEL_FORMS = {
    "bytes": lambda images: images,
    "whole": lambda images: images.astype(np.int64),
    "to 255": lambda images: images.astype(np.float32),
    "to 1": lambda images: (images / 255).astype(np.float32),
    "channels first": lambda images: images.transpose(0, 3, 1, 2),
    "fortran": np.asfortranarray,
}
LABEL_FORMS = {
    "whole": lambda labels: labels,
    "column": lambda labels: labels.astype(np.uint8)[:, None],
    "one-hot": lambda labels: np.eye(12)[labels],
    "float": lambda labels: labels.astype(np.float32),
    "text": lambda labels: labels.astype("U"),
    "bytes": lambda labels: labels.astype("S"),
}


@pytest.mark.parametrize("label_form", LABEL_FORMS)
@seeded(10)
@given(one_of([*PIXEL_FORMS]), one_of([1, 3, 4]), st.booleans(), GENERATORS)
def test_an_npz_comes_back_exactly(label_form, pixel_form, channels, dark, rng):
    images, labels = noise(rng, 6, *rng.integers(5, 9, 2), channels), rng.integers(12, size=6)
    if dark:  # on its own, this split would pass for one that runs from 0 to 1
        images[4:] %= 2
    x, y = PIXEL_FORMS[pixel_form](images), LABEL_FORMS[label_form](labels)
    file = file_of("set.npz", npz(x_train=x[:4], y_train=y[:4], x_test=x[4:], y_test=y[4:]))
    expected = samples_of(images, labels)
    assert samples_in(file) == [expected[:4], expected[4:]]
    train, held_out = samples_in(file_of("set.npz", npz(images=x, labels=y)))
    assert held_out
    assert sorted(train + held_out) == sorted(expected)


ARRAYS = st.builds(
    lambda shape, value: np.full(shape, value),
    one_of([(), (0,), (1,), (2,), (2, 0), (2, 2), (1, 5, 5), (2, 5, 5), (2, 0, 5), (2, 5, 5, 2)]),
    one_of([np.uint8(1), True, -1, 300, 0.5, math.nan, 1j, "a", b"\xff"]),
)


@seeded(100)
@given(st.dictionaries(one_of(["x_train", "y_train", "x_test", "y_test"]), ARRAYS, max_size=2))
def test_an_npz_of_any_arrays_is_usable_or_refused(odd):
    images, labels = np.zeros((2, 5, 5), np.uint8), np.arange(2)
    arrays = {"x_train": images, "y_train": labels, "x_test": images, "y_test": labels} | odd
    file = file_of("set.npz", npz(**arrays))
    if message := refusal_of(samples_in, file):
        assert str(file) in message
    else:
        data = read_data(file, None, 0)
        assert "nan" not in data.classes
        for split in (data.train, data.held_out):
            count, height, width, channels = split.images.shape
            assert (count, height, channels) == (len(split.labels), width, 3)
            assert (split.images.dtype, split.images.size > 0) == (np.uint8, True)


def damaged(content, rng, checked):
    """Cut short, or with a bit flipped, within the first `checked` bytes."""
    at = rng.integers(checked)
    flipped = bytes([content[at] ^ 1 << rng.integers(8)])
    return content[:at] if rng.integers(2) else content[:at] + flipped + content[at + 1 :]


def zip_entries_size(content):
    """The index that follows the entries has no checksum."""
    return int.from_bytes(content[-6:-2], "little")


def check_same_or_refused(read, path, expected):
    try:
        found = read(path)
    except HotlapError as error:
        assert path.name in str(error)
    else:
        assert found == expected


@seeded(30)
@given(GENERATORS)
def test_a_damaged_npz_never_gives_other_samples(rng):
    images, labels = noise(rng, 4, 8, 8, 3), rng.integers(9, size=4)
    content = npz(x_train=images, y_train=labels, x_test=images, y_test=labels)
    file = file_of("set.npz", damaged(content, rng, zip_entries_size(content)))
    check_same_or_refused(samples_in, file, [samples_of(images, labels)] * 2)


def files_in(archive):
    folder = locate(archive)
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("suffix", [".zip", ".tar", ".tar.gz", ".tar.xz", ".tar.bz2"])
@seeded(12)
@given(GENERATORS)
def test_an_archive_gives_all_its_files_exactly_or_is_refused(suffix, rng):
    # A plain tar has checksums for its headers only, so its files are empty here.
    sizes = rng.integers(1 if suffix == ".tar" else 6000, size=4)
    files = {f"set/{n % 2}/{n}.bin": rng.bytes(size) for n, size in enumerate(sizes)}
    content = data_writers.archive(files, suffix)
    assert files_in(file_of(f"set{suffix}", content)) == files
    checked = {".zip": zip_entries_size(content), ".tar": 512 * len(files)}
    broken = damaged(content, rng, checked.get(suffix, len(content)))
    check_same_or_refused(files_in, file_of(f"set{suffix}", broken), files)


IMAGE_WRITERS = {".png": data_writers.png, ".PNG": data_writers.png, ".pgm": data_writers.netpbm}
# CIFAR-100 has a class called "train".
CLASSES = st.lists(one_of(["cat", "Dog", "10", "9", "猫 b", "train"]), min_size=3, unique=True)


@seeded(25)
@given(CLASSES, one_of(["one folder", "splits", "tiny imagenet"]), GENERATORS)
def test_image_folders_come_back_exactly_and_a_cut_image_is_named(classes, layout, rng):
    files, expected, side = {}, [[], []], rng.integers(2, 7)
    annotations = ""
    for number, name in enumerate(classes * 2):
        held_out = number >= len(classes)
        # Longer by an even number, so that its centre is made of whole pixels.
        size = rng.permutation([side, side + 2 * rng.integers(2)])
        image, suffix = noise(rng, *size, rng.choice([1, 3, 4])), rng.choice([*IMAGE_WRITERS])
        folder = name if layout == "one folder" else f"{'val' if held_out else 'train'}/{name}"
        if layout == "tiny imagenet" and held_out:
            folder = "val/images"
            annotations += f"{number}{suffix}\t{name}\t0\t0\t1\t1\r\n"
        files[f"{folder}/{number}{suffix}"] = IMAGE_WRITERS[suffix](image, rng.integers(2))
        expected[held_out] += samples_of([image], [name])
    cut = rng.choice([*files])
    if annotations:
        files["val/val_annotations.txt"] = annotations.encode()

    def samples(path):
        train, held_out = samples_in(path)
        return sorted(train + held_out), layout == "one folder" or sorted(held_out)

    whole = sorted(expected[0] + expected[1]), layout == "one folder" or sorted(expected[1])
    assert samples(written(files)) == whole
    folder = written(files | {cut: files[cut][: rng.integers(len(files[cut]))]})
    check_same_or_refused(lambda _: samples(folder), Path(cut), whole)


def test_an_annotated_image_that_is_missing_is_named():
    image = data_writers.png(np.zeros((2, 2, 3), np.uint8))
    files = dict.fromkeys(["train/a/0.png", "train/b/0.png", "val/images/0.png"], image)
    folder = written(files | {"val/val_annotations.txt": b"0.png\ta\nlost.png\tb\n"})
    with pytest.raises(BadInput, match=r"lost\.png"):
        read_data(folder, None, 0).held_out.images.decoded()


# Statistics

SECONDS = st.floats(1e-3, 1)
# For each pair of processes, the (baseline, variant) times of each round.
PAIRS = st.lists(
    st.lists(st.tuples(SECONDS, SECONDS), min_size=2, max_size=5), min_size=1, max_size=6
)


def speedup(pairs, baseline_unit=1, variant_unit=1):
    return estimate(
        [
            log_ratios([b * baseline_unit for b, _ in pair], [v * variant_unit for _, v in pair])
            for pair in pairs
        ]
    )


def figures(found):
    return [found.low, found.value, found.high]


@seeded(50)
@given(PAIRS, st.floats(1e-3, 1e3), st.randoms(use_true_random=True))
def test_a_speedup_depends_on_neither_side_nor_unit_nor_order(pairs, factor, random):
    found = speedup(pairs)
    low, value, high = same = figures(found)
    assert low <= value <= high
    swapped = figures(speedup([[(v, b) for b, v in pair] for pair in pairs]))
    assert swapped == pytest.approx([1 / high, 1 / value, 1 / low], abs=0, rel=1e-6)
    assert swapped == pytest.approx(figures(found.inverse()))
    assert figures(speedup(pairs, factor, factor)) == pytest.approx(same)
    assert figures(speedup(pairs, factor)) == pytest.approx([factor * each for each in same])
    shuffled = random.sample([random.sample(pair, len(pair)) for pair in pairs], len(pairs))
    assert figures(speedup(shuffled)) == pytest.approx(same)
    assert figures(speedup([*pairs, [(factor, 1)]])) == same  # one round says nothing


@seeded(40)
@given(st.integers(1, 8), st.integers(2, 9), one_of([0, 0.01, 0.3]), GENERATORS)
def test_a_speedup_agrees_with_scipy(count, rounds, spread, rng):
    ratios = rng.normal(0.2, 0.05, (count, rounds)) + rng.normal(0, spread, (count, 1))
    found = estimate(ratios.tolist())
    assert found.value == pytest.approx(scipy_stats.gmean(np.exp(ratios), axis=None))
    assert variance(ratios[0]) == pytest.approx(np.var(ratios[0], ddof=1))
    assert standard_error(ratios[0]) == pytest.approx(scipy_stats.sem(ratios[0]))
    pooled = math.sqrt(ratios.var(axis=1, ddof=1).mean() / ratios.size)
    of_rounds = np.exp(scipy_stats.t.interval(0.95, ratios.size - count, ratios.mean(), pooled))
    if count == 1:
        alone = estimate(ratios.tolist(), spread=0)
        if rounds < 4 and ratios.std(ddof=1) < 0.05:
            error = 0.05 / math.sqrt(rounds)
            of_rounds = np.exp(scipy_stats.t.interval(0.95, rounds - 1, ratios.mean(), error))
        assert [alone.low, alone.high] == pytest.approx(of_rounds)
    elif count >= 4:
        of_pairs = np.exp(scipy_stats.ttest_1samp(ratios.mean(axis=1), 0).confidence_interval())
        assert [found.low, found.high] == pytest.approx(max(of_rounds, of_pairs, key=np.ptp))


@seeded(80)
@given(st.integers(0, 60) | st.integers(480, 1200), one_of([50, 90, 99]), GENERATORS)
def test_a_percentile_agrees_with_numpy_and_has_five_timings_beyond_it(count, percent, rng):
    seconds = rng.lognormal(size=count)
    # Just under it, since numpy's rounding can push an exact rank up by one.
    rank = percent - 1e-9
    expected = np.percentile(seconds, rank, method="inverted_cdf") if count else math.inf
    supported = (seconds > expected).sum() >= 5
    assert percentile(seconds.tolist(), percent) == (expected if supported else None)
