"""What reports say, the files that they come in, and `hotlap report`."""

import codecs
import csv
import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace
from PIL import Image
from test_cli import Page

from hotlap.cli import main
from hotlap.report import charts, outputs, terminal
from hotlap.report.document import Chart, Document, Facts, Listing, Section, Table
from hotlap.report.drawing.palette import COLOURS
from hotlap.report.drawing.png import to_png
from hotlap.report.drawing.shapes import Label, fitted
from hotlap.report.drawing.svg import to_svg
from hotlap.report.html import to_html
from hotlap.report.markdown import to_markdown
from hotlap.report.operators import short_kernel_name
from hotlap.report.progress import Progress
from hotlap.results.folder import read_record, write_record
from hotlap.results.models import Artifact, Footprint, Inference, Node, SavedModel
from hotlap.results.profile import CallRow, Operator, Phases
from hotlap.results.schema import (
    Best,
    Contribution,
    Export,
    Gate,
    Measured,
    Sweep,
    Variant,
    WholeJob,
)
from hotlap.results.training import Score, Trained
from hotlap.stats.speedup import Speedup

STORED = Path(__file__).parent / "formats/1"
HOSTILE = "=1+1</noscript><img src=x onerror=alert(1)>[b](c) *d* `e` | $f$ @g {{h}}\x1b[2J"
HARMLESS = HOSTILE.replace("\x1b", "\\x1b")
KERNEL = (
    "void cudnn::cnn::wgrad_alg1_engine<float, float, 128, 5, 5, 3, 3, 3, false, false>(int, int, "
    "int, float const*, int, float*, float const*, kernel_grad_params, unsigned long long)"
)


def stored(kind):
    return read_record(STORED / kind)


def profile_of(leaves, hot=()):
    """A profile with these {path: forward seconds}, under the parents that their dots imply."""
    profile, layers = stored("profile"), {}
    blank = replace(profile.layers[0], calls=1, parameters=0, limit=None)
    figures = [name for name in blank.__struct_fields__ if name.endswith(("seconds", "spread"))]
    blank = replace(blank, **dict.fromkeys([*figures, "backward_flops", "forward_flops"], 0))
    for leaf, seconds in leaves.items():
        paths = ["", *itertools.accumulate(leaf.split("."), "{}.{}".format)]
        for parent, path in itertools.pairwise([None, *paths]):
            if path not in layers:
                layers[path] = replace(blank, path=path, parent=parent, type="Block", own_flops=0)
            layers[path].forward_seconds += seconds
        layers[leaf].type, layers[leaf].own_forward_seconds = "Leaf", seconds
    total = sum(leaves.values())
    times = {"type": "Leaf", "backward_seconds": 0, "forward_spread": 0}
    return replace(
        profile,
        layers=list(layers.values()),
        calls=[
            CallRow(path=p, forward_seconds=s, hot=p in hot, **times) for p, s in leaves.items()
        ],
        step=replace(profile.step, seconds=total),
        phases=Phases(forward=total),
        totals=replace(profile.totals, unattributed_seconds=0),
    )


def variant(name, value, width=0.01, **others):
    speedup = Speedup(value, value - width, value + width)
    fields = {"recipe": {}, "verdict": speedup.verdict(), "reason": "", "speedup": speedup}
    return Variant(name=name, **fields | others)


def records(name="mine"):
    """Each kind of run with all its optional parts, and `name` wherever users choose the text."""
    train, score = stored("train"), Score(name="accuracy", value=0.75, error=0.02, samples=500)
    job = replace(train.job, target=name, data=name)
    artifact = Artifact(file="model.onnx", kind="onnx", device="cpu", recipe={})
    footprint = Footprint(file_bytes=3 * 2**20, kernels=21, integer_kernels=19)
    models = [
        SavedModel(
            name=name, artifact=artifact, footprint=footprint, errors={1: 2e-6}, score=score
        ),
        SavedModel(name="tensorrt", reason=name),
    ]
    epochs = [replace(train.epochs[0], seconds=2, metric=metric) for metric in (0.5, 0.7, 0.75)]
    measured = {
        "seconds": 0.1,
        "samples_per_second": 80,
        "peak_bytes": 2**28,
        "phases": Phases(data=0.01, forward=0.03, backward=0.06),
        "metric": 0.75,
        "trained": Trained(epochs=epochs, epoch_seconds=2, total_seconds=6, score=score),
        "inference": [Inference(batch_size=64, seconds=0.0123, peak_bytes=2**27, speedup=None)],
        "footprint": footprint,
    }
    rows = {
        "job": job,
        "baseline": Measured(recipe={}, **measured),
        "variants": [
            variant(name, 1.5, recipe={"batch_size": 16}, **measured),
            variant("batch_size=4", 0.5, recipe={"batch_size": 4}, **measured),
            variant("amp=bf16", 1, verdict="failed", reason=name, speedup=None),
        ],
        "metric_name": "accuracy",
        "accuracy_checked": True,
    }
    best = Best(**msgspec.structs.asdict(rows["variants"][0]), code=f"# {name}\n```\n")
    best.check = "outputs match on 3 batches"
    kernel = Operator(
        name=KERNEL, kernel=True, calls=4, own_seconds=1e-4, total_seconds=1e-4, layers={name: 1}
    )
    sweep = Sweep(knob="batch_size", variants=["batch_size=4", name], sweet_spot=16)
    common = {"started": train.started, "environment": train.environment, "status": "complete"}
    return {
        "profile": replace(
            profile_of({"a.first": 0.001, name: 0.009}, hot=[name]),
            job=job,
            operators=[kernel],
            nodes=[Node(name="node_7", type="QLinearConv", layers=[name], seconds=0.002)],
            validation_seconds=0.0025,
        ),
        "compare": replace(stored("compare"), sweeps=[sweep], **rows),
        "tune": replace(stored("tune"), best=best, artifact=None, **rows),
        "train": replace(train, job=job, epochs=epochs, score=score, models=models),
        "export": Export(job=job, recipe={}, models=models, score=score, **common),
    }


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def rendered(document):
    """The Markdown as an independent parser reads it."""
    return Page(
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(to_markdown(document))
    )


PICTURES = {
    "profile": {"phases", "call-order", "flame", "memory", "roofline"},
    "compare": {"speedups", "sweep-batch-size", "accuracy-speed", "accuracy-time", "phases"},
    "tune": {"speedups", "phases", "phases-2", "accuracy-speed", "accuracy-time"},
    "train": {"accuracy-time", "training-loss-time", "phases"},
    "export": set(),
}
SHOWN = {
    "profile": [
        "QLinearConv nodes take 100%",
        "validation takes another 2.50 ms for each step, 20%",
    ],
    "compare": ["19 of 21", "3.00 MiB", "12.3 ms", "Sweet spot: batch_size=16"],
    "tune": [
        "batch_size = 16",
        "Checked: outputs match on 3 batches",
        "60% of its time in backward",
    ],
    "train": ["19 of 21", "75.00% ± 2.00%"],
    "export": ["19 of 21", "within 2.0e-06", "Not saved: tensorrt"],
}


@pytest.mark.parametrize("kind", PICTURES)
def test_every_kind_writes_its_files_and_keeps_users_text_as_text(kind, tmp_path):
    record = records(HOSTILE)[kind]
    outputs.write_outputs(tmp_path, record)
    assert {path.name for path in tmp_path.iterdir()} <= {"result.json", *outputs.FILE_NAMES}
    assert {path.stem for path in tmp_path.glob("charts/*.png")} == PICTURES[kind]

    assert read_record(tmp_path) == record

    document = outputs.document_of(record)
    page, summary = Page((tmp_path / "report.html").read_text()), rendered(document)
    assert (tmp_path / "summary.md").read_text() == to_markdown(document)
    for shown in (page.text, summary.text, " ".join(terminal.to_text(document).split())):
        assert HARMLESS in shown
        assert "\x1b" not in shown
        assert [words for words in SHOWN[kind] if words not in shown] == []
    assert "img" not in page.tags
    assert not summary.tags & {"img", "a", "em", "noscript"}
    cells = [
        cell for path in tmp_path.glob("*.csv") for row in read_csv(path) for cell in row.values()
    ]
    assert {cell for cell in cells if "onerror" in cell} == {f"'{HARMLESS}"}


@pytest.mark.parametrize(
    "words",
    [
        *("# a", "1. a", "- a", "> a", "---", "    a", "_a_", "a_b __c__", "~~a~~", "a\\|b\\"),
        *("&amp;", "<http://a.test>", "![a](b)", "`@a`", "@a@b", "a\n===\n\n```", "**", "[a]: b"),
    ],
)
def test_markdown_adds_no_markup_to_any_text(words):
    blocks = [words, Table([words], "l", [[words]]), Facts([(words, words)]), Listing(words)]
    page = rendered(Document(words, words, words, [words], [Section(words, blocks)]))
    ours = {"h2", "h3", "p", "strong", "blockquote", "ul", "li", "pre", "code", "br"}
    assert page.tags <= ours | {"table", "thead", "tbody", "tr", "th", "td"}
    assert "".join(page.text.split()) == "{0}{0}{0}{0}{0}{0}{0}{0}{0}:{0}{0}".format(
        "".join(words.split())
    )


def test_markdown_mentions_nobody_and_leaves_knobs_readable():
    summary = to_markdown(Document("channels_last=on", "@all, see #12 at https://a.test/b", "", []))
    assert summary == "## channels_last=on\n\n`@all`, see `#12` at `https://a.test/b`\n"


def test_a_running_record_gets_its_page_but_no_pictures(tmp_path):
    outputs.write_outputs(tmp_path, replace(records()["compare"], status="running"))
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "charts").exists()


def test_runs_that_measured_nothing_or_diverged_still_have_reports():
    made, nothing = records(), {"baseline": Measured(recipe={}), "variants": [], "sweeps": []}
    memory = replace(made["profile"].memory, timeline=[], phase_starts=[])
    diverged = [replace(e, loss=float("nan"), metric=float("inf")) for e in made["train"].epochs]
    for record, said in [
        (replace(made["compare"], **nothing), "No variant is shown to be faster"),
        (replace(made["tune"], best=None, **nothing), "No winner"),
        (replace(made["train"], epochs=[], score=None), "No epoch"),
        (replace(made["train"], epochs=diverged), "nan"),
        (replace(made["profile"], layers=[], calls=[], operators=[], memory=memory), "QLinearConv"),
        (replace(made["export"], models=[]), "Nothing was saved"),
    ]:
        assert said in Page(to_html(outputs.document_of(record))).text


def marks(chart, tag, colour):
    """The shapes of one colour in a chart's SVG, as (left, top, right, bottom)."""
    found = []
    for shape in ElementTree.fromstring(to_svg(chart)).iter(tag):
        if f"var(--{colour})" in (shape.get("fill"), shape.get("stroke")):
            points = [map(float, point.split(",")) for point in shape.get("points").split()]
            xs, ys = zip(*points, strict=True)
            found.append((min(xs), min(ys), max(xs), max(ys)))
    return found


def test_bars_are_to_scale_and_hot_ones_are_red_and_named_in_both_pictures(tmp_path):
    chart = charts.call_order_chart(profile_of({"a": 1, "b": 2, "c": 8}, hot=["c"]).calls)
    (a, b, _legend), (c, *_marks) = (marks(chart, "polygon", name) for name in ("blue", "red"))
    assert [(bar[3] - bar[1]) / (a[3] - a[1]) for bar in (b, c)] == pytest.approx([2, 8], rel=0.01)
    assert "c" in [label.text for label in ElementTree.fromstring(to_svg(chart)).iter("text")]

    outputs.write_document(tmp_path, Document("", "", "", [], [Section("", [chart])]))
    with Image.open(tmp_path / "charts/call-order.png") as image:
        pixels = {"#{:02x}{:02x}{:02x}".format(*rgb): n for n, rgb in image.getcolors(2**24)}
    red, blue = (pixels[COLOURS[name][0]] for name in ("red", "blue"))
    assert red / blue == pytest.approx(8 / 3, rel=0.06)


@pytest.mark.parametrize("bold", [False, True])
def test_pictures_draw_signs_and_accented_names_without_boxes(bold):
    def picture(character):
        return to_png(Chart("", "", 20, [Label(0, 10, character, bold=bold)]), "")

    box = picture("\U0010fffd")  # for private use, so in no font
    assert picture("层") == box != picture(" ")
    assert [each for each in "×–−µ±…→▲▼·éüñŁřşễλЖ" if picture(each) == box] == []


def test_one_hot_call_among_thousands_is_still_drawn():
    calls = profile_of({f"n{i}": 1 + 9 * (i == 1234) for i in range(3000)}, hot=["n1234"]).calls
    chart = charts.call_order_chart(calls)
    assert len(chart.shapes) < 500
    assert "1235. n1234 (Leaf): 10.0 s" in to_svg(chart)


def test_twice_and_half_as_fast_lie_equally_far_from_the_baseline():
    chart = charts.speedup_chart([variant("a", 2), variant("b", 0.5)])
    ((baseline, *_),) = marks(chart, "polyline", "dim")
    (fast,), (slow,) = marks(chart, "polygon", "blue"), marks(chart, "polygon", "red")
    assert fast[0] > baseline
    assert (fast[0] + fast[2] + slow[0] + slow[2]) / 4 == pytest.approx(baseline, abs=0.2)


def test_flames_lie_under_their_parents():
    layers = profile_of({"a.x": 1, "a.y": 2, "b": 1}).layers
    chart = charts.flame_chart(layers, frozenset(["a.y"]))
    (a, b), (y,) = marks(chart, "polygon", "blue-pale"), marks(chart, "polygon", "red-fill")
    assert [a[0], a[2], b[0], y[0], y[2]] == pytest.approx([0, 720, 720, 240, 720], abs=1)
    assert y[1] > a[3]


def test_a_profiles_answer_names_the_bound_the_change_and_its_gain():
    profile = stored("profile")
    finding = replace(profile.findings[0], message="Load in workers.", max_gain=4)
    step, phases = replace(profile.step, seconds=0.2, samples=8), Phases(data=0.15, forward=0.05)
    record = replace(profile, step=step, phases=phases, findings=[finding])
    document = outputs.document_of(record)
    assert document.answer == "Load in workers (that could save up to 75% of the job's time)."
    assert "(40.0 samples a second), 75% of it in data, which bounds" in document.explanation
    finding.gain, finding.recipe, record.validation_seconds = 2, "workers=2", 0.05
    answer = outputs.document_of(record).answer
    assert answer == "Try workers=2, which could save about 40% of the job's time."
    finding.gain = finding.max_gain = 100
    record.validation_seconds = 0
    shown = terminal.to_text(outputs.document_of(record))
    assert "could save nearly all of" in shown and "100.00×" not in shown


def whole_job(seconds, setup=0.0, validation=None):
    parts = {"setup_seconds": setup, "validation_seconds": validation, "first_epoch_seconds": 1}
    unknown = dict.fromkeys(["later_epoch_seconds", "cached_share"])
    return WholeJob(seconds=seconds, epochs=1, epochs_assumed=False, **parts, **unknown)


def test_tunes_answer_is_one_sentence_about_as_much_of_the_job_as_is_known():
    record = records("compile=on")["tune"]

    def saving():
        return outputs.document_of(record).answer.removeprefix("Use compile=on to ")

    record.job_steps = None
    assert saving() == "save about 33% of the job's time after its set-up."
    record.job_steps, record.best.saved_seconds = 900, 25
    assert saving() == "save about 25 s of the 90 s that the job spends in its 900 steps."
    record.baseline.whole_job, record.best.whole_job = whole_job(9000), whole_job(6000)
    assert saving() == "cut the whole job from about 2.5 h to 100 min."
    record.best.risk = "model-changing"
    assert saving().endswith("100 min, but it changes what the model learns.")


def test_waste_is_drawn_as_shares_of_the_whole_job():
    record = records()["tune"]
    record.baseline.whole_job = whole_job(100, setup=20, validation=30)
    record.findings = [replace(stored("profile").findings[0], share=0.8, gain=2.5, recipe="a=b")]
    document = outputs.document_of(record)
    chart = document.sections[0].blocks[0]
    whole = marks(chart, "polygon", "panel")[0][2]

    def shares(colour):
        return [bar[2] / whole for bar in marks(chart, "polygon", colour) if bar[0] == 0 < bar[2]]

    found = [*shares("amber-fill"), *shares("amber"), *shares("grey-fill")]
    assert found == pytest.approx([0.4, 0.3, 0.2, 0.3], abs=0.002)
    assert re.search(r"█{6}░{2} +40% +30% +a=b", terminal.to_text(document))
    record.findings[0].recipe = "generate=ctranslate2,weight_type=int8"
    page = to_html(outputs.document_of(record))
    assert ">40%<" in page and ">generate=ctranslate2, weight_type=int8 could save 30%<" in page
    assert "Two findings" not in page


def test_repeated_blocks_are_named_once_on_the_roofline_and_among_operators():
    profile = profile_of({f"layer.{n}.dense": seconds for n, seconds in enumerate([1, 1, 1.5])})
    leaves = [layer for layer in profile.layers if layer.type == "Leaf"]
    for layer in leaves:  # the same work in each
        share = 0.7 / layer.own_seconds
        layer.limit = replace(
            profile.roofline.step, share=share, compute_share=share, memory_share=share / 2
        )
    profile.operators = [
        replace(stored("profile").operators[0], layers={layer.path: 1 for layer in leaves})
    ]
    shown = {each.title: each.blocks for each in outputs.document_of(profile).sections}
    chart, table, _ = shown["Roofline"]
    named = [each.text for each in chart.shapes if isinstance(each, Label) and "dense" in each.text]
    assert named == [shown["Operators"][0].rows[0][-1]] == ["layer.0–2.dense"]
    assert table.rows[1][2:] == ["60%", "60%", "30%"]


def test_shortened_names_keep_whole_parts():
    assert fitted("bert.encoder.layer.0.dense", 140) == "…layer.0.dense"
    assert fitted("channels_last=on, cache=on", 140) == "…cache=on"
    flame = charts.flame_chart(
        profile_of({"a_very_long_name.layer.0": 1, "b": 9}).layers, frozenset()
    )
    assert "layer.0" in [each.text for each in flame.shapes if isinstance(each, Label)]


def test_progress_in_a_notebook_is_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")  # as ipykernel does
    with Progress() as say:
        say("Timing")
    assert re.fullmatch(r"\[ +\d+ s\] Timing\n", capsys.readouterr().out)


def test_repeated_blocks_are_folded_but_for_one_that_stands_out():
    times = {f"layer.{n}.{part}": s for n in range(6) for part, s in (("dense", 8), ("norm", 1))}
    times["layer.4.norm"] = 20
    hot = ["layer.1.dense", "layer.2.dense", "layer.4.norm"]
    sections = outputs.document_of(profile_of(times, hot)).sections
    shown = {each.title: each.blocks[0] for each in sections if each.only == "terminal"}
    assert [[row[n].text for n in (1, 3, -1)] for row in shown["Hot calls"].cells()] == [
        ["layer.0–3.dense", "32.0 s", "4"],
        ["layer.4.norm", "20.0 s", "1"],
    ]
    tree = {row[0].text: row[2].text for row in shown["Layers"].cells()}
    assert (len(tree), tree["layer.0–3"], tree["layer.5"]) == (11, "36.0 s", "9.00 s")


def test_a_narrow_phase_has_its_whole_name_or_none_and_one_core_is_singular():
    chart = charts.phase_chart([("step", Phases(forward=0.97, optimizer=0.03))])
    assert min(len(shape.text) for shape in chart.shapes if isinstance(shape, Label)) > 1
    record = stored("profile")
    record.environment.cores = 1
    assert not re.search(r"\b1 (usable )?cores", Page(to_html(outputs.document_of(record))).text)


def test_a_winner_that_changes_the_model_comes_with_one_that_does_not():
    rows = [variant("batch_size=64", 2, risk="model-changing"), variant("compile=on", 1.25)]
    document = outputs.document_of(replace(records()["compare"], variants=rows, sweeps=[]))
    assert document.answer.startswith("Fastest: batch_size=64, 2.00× faster")
    assert document.answer.endswith("but it changes what the model learns.")
    assert "compile=on: 1.25×" in document.explanation


@pytest.mark.parametrize(
    ("row", "tripped", "said"),
    [
        (variant("new", 0.8), True, ["new is slower than mine", "+25.0%", "gate at 5% tripped"]),
        (variant("new", 2), False, ["new is 2.00× faster than mine", "-50.0%", "did not trip"]),
        (variant("new", 1), False, ["new is as fast as mine", "did not trip"]),
        (variant("new", 1, 0.2), False, ["not shown to be faster or slower", "-16.7% to +25.0%"]),
        (
            variant("new", 1, verdict="failed", reason="it crashed", speedup=None),
            False,
            ["could not be compared with mine: it crashed", "has no result"],
        ),
    ],
)
def test_the_answer_of_against(row, tripped, said):
    gate = Gate(fail_above=0.05, tripped=tripped)
    record = replace(records()["compare"], against="new", variants=[row], sweeps=[], gate=gate)
    answer = outputs.document_of(record).answer
    assert [words for words in said if words not in answer] == []


def test_an_untrained_variant_is_not_plotted_among_trained_ones():
    record = records()["compare"]
    record.variants[1].trained = None
    (section,) = (s for s in outputs.document_of(record).sections if s.title == "Accuracy")
    drawn = Page(to_svg(section.blocks[0])).text
    assert "mine" in drawn
    assert "batch_size=4" not in drawn


def test_a_section_named_after_an_earlier_one_is_a_part_of_it():
    titles = ["a", "a: Speed", "a: Costs", "b: Speed", "c", "d"]
    html = to_html(Document("", "", "", [], [Section(title, ["text"]) for title in titles]))
    assert re.findall("<h3>(.*)</h3>", html) == ["a: Speed", "a: Costs"]
    assert re.findall("<a .*>(.*)</a>", html) == ["a", "b: Speed", "c", "d"]


def test_the_terminal_lists_only_untried_knobs_that_are_within_reach():
    record = records("job.py")["tune"]
    record.untried = {
        "compile=on": "no time was left",
        "engine": "not installed: pip install it",
        "amp": "left out by --exact",
        "tf32": "it needs a GPU",
    }
    document = outputs.document_of(record)
    shown = terminal.to_text(document)
    assert [why in shown for why in record.untried.values()] == [True, True, True, False]
    assert "it needs a GPU" in to_html(document)


def test_settings_that_were_measured_together_share_their_gain():
    record = records("job.py")["tune"]
    gain = record.best.speedup
    record.best.contributions = [
        Contribution(knob=knob, value="on", speedup=gain, method="together")
        for knob in ("one", "two")
    ]
    assert "one=on, two=on" in terminal.to_text(outputs.document_of(record))


def test_a_scripts_recipe_is_used_with_hotlap_run():
    record = records("my train.py")["tune"]
    record.job.script, record.job.arguments = True, ["--data", "my set"]
    shown = terminal.to_text(outputs.document_of(record))
    assert "hotlap run 'my train.py' --recipe RUN_FOLDER -- --data 'my set'" in shown
    assert "The lines to change in the script" in shown
    assert "hotlap.apply" not in shown


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (KERNEL, "wgrad_alg1_engine"),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>, "
            "std::array<char*, 3ul> >(int, at::native::CUDAFunctor_add<float>)",
            "vectorized_elementwise_kernel<CUDAFunctor_add>",
        ),
        ("void at::native::(anonymous namespace)::max_pool<float>(int)", "max_pool"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)"),
        ("a" * 100 + "z" * 100, "a" * 26 + "…" + "z" * 25),
    ],
)
def test_kernel_names_are_shortened(name, short):
    assert short_kernel_name(name) == short


def test_a_kernels_full_name_stays_in_the_csv(tmp_path):
    record = records()["profile"]
    outputs.write_tables(tmp_path, record)
    assert read_csv("operators.csv")[0]["name"] == KERNEL
    shown = terminal.to_text(outputs.document_of(record))
    assert "wgrad_alg1_engine (kernel)" in shown
    assert "cudnn" not in shown


@pytest.mark.parametrize("kind", ["profile", "compare", "tune", "train"])
def test_report_redraws_a_stored_run_and_leaves_the_rest(kind, capsys):
    run = Path(shutil.copytree(STORED / kind, "run"))
    (run / "recipe.toml").write_text("# edited")
    (run / "report.html").write_text("stale")
    assert main(["report", "run"]) == 0
    target = json.loads((run / "result.json").read_text())["job"]["target"]
    for shown in (capsys.readouterr().out, Page((run / "report.html").read_text()).text):
        assert f"hotlap {kind} {target}" in shown
    assert (run / "result.json").read_bytes() == (STORED / kind / "result.json").read_bytes()
    assert (run / "recipe.toml").read_text() == "# edited"


def test_report_draws_elsewhere_but_never_over_another_run(capsys):
    Path("mailed.json").write_bytes(codecs.BOM_UTF8 + (STORED / "compare/result.json").read_bytes())
    assert main(["report", "mailed.json", "--markdown"]) == 0
    printed = capsys.readouterr().out
    assert [path.name for path in Path().iterdir()] == ["mailed.json"]
    for _ in range(2):
        assert main(["report", "mailed.json", "--out", "drawn", "--markdown"]) == 0
        assert capsys.readouterr().out == Path("drawn/summary.md").read_text() == printed
    assert main(["report", str(STORED / "tune"), "--out", "drawn"]) == 2
    assert "never overwrites" in capsys.readouterr().err
    assert Path("drawn/summary.md").read_text() == printed


def edited(**changes):
    content = json.loads((STORED / "profile/result.json").read_text())
    return json.dumps(content | msgspec.to_builtins(changes)).encode()


DAMAGE = {
    "empty": lambda: b"",
    "cut short": lambda: edited()[:900],
    "not text": lambda: b'{"kind": "\xff\xfe"}',
    "a list": lambda: b"[1]",
    "endlessly nested": lambda: b"[" * 100_000,
    "wrong type": lambda: edited(layers="many"),
    "unknown kind": lambda: edited(kind="benchmark"),
    "no time": lambda: edited(step=replace(stored("profile").step, seconds=0)),
    "orphans": lambda: edited(layers=stored("profile").layers[1:]),
    "newer": lambda: edited(format=2, layers="reshaped"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_newer_result_is_refused(damage, capsys):
    Path("result.json").write_bytes(DAMAGE[damage]())
    for command in (["report", "."], ["diff", str(STORED / "profile"), "."]):
        assert main(command) == 2
        error = capsys.readouterr().err
        assert error.startswith("hotlap: error: result.json ")
        assert ("newer hotlap" if damage == "newer" else "damaged") in error
    assert [path.name for path in Path().iterdir()] == ["result.json"]


def test_report_and_diff_import_nothing_heavy(tmp_path):
    write_record(tmp_path, stored("compare"))
    code = (
        "import sys; sys.modules['matplotlib'] = None  # as without the dev extra\n"
        "from hotlap.cli import main\n"
        "assert main(['report', '.']) == main(['diff', '.', '.']) == 0\n"
        "assert not {'torch', 'numpy', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert (tmp_path / "charts/speedups.png").is_file()
