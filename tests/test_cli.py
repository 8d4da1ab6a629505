"""The command line: its output, its files and its errors."""

import codecs
import csv
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from rich.console import Console

from hotlap.cli import main
from hotlap.knobs.registry import resolve
from hotlap.report import terminal
from hotlap.report.document import Document, Section, Table

JOB = """
import torch, hotlap, tiny

def workload():
    print("chatter")
    return hotlap.Workload(tiny.mlp(), tiny.vectors())

def bare():
    return tiny.mlp()

class Buggy(torch.nn.Linear):
    def forward(self, x):
        return self.misspelt(x)

def buggy():
    return hotlap.Workload(Buggy(8, 3), tiny.vectors())

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def job_file(isolated):
    Path("job.py").write_text(JOB)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "hotlap", "tune", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--budget" in done.stdout
    assert "hotlap.cli.parser" in imported
    assert not imported & {"torch", "numpy", "scipy", "rich", "jinja2"}


def test_a_missing_file_is_reported_before_torch_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "hotlap", "tune", "missing.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "script not found: missing.py" in done.stderr) == (2, True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_json_is_alone_on_stdout_and_has_the_fixed_keys(capfd):
    Path("mine.toml").write_text("fused_optimizer = true")
    command = "compare job:workload threads=2 --set threads=1 --pairs 1 mine.toml --json --out run"
    assert main(command.split()) == 0
    result = json.loads(capfd.readouterr().out)
    assert result == json.loads(Path("run/result.json").read_text())
    assert (result["format"], result["kind"], result["status"]) == (1, "compare", "complete")
    assert {"seconds", "samples", "metric"} <= result["baseline"].keys()
    assert result["environment"]["packages"]["torch"] == torch.__version__
    assert [(row["name"], row["recipe"]) for row in result["variants"]] == [
        ("threads=2", {"threads": 2}),
        ("mine.toml", {"threads": 1, "fused_optimizer": "on"}),
    ]
    assert result["variants"][0]["speedup"].keys() == {"value", "low", "high"}
    assert {path.name for path in Path("run").iterdir()} == {
        "result.json",
        "report.html",
        "summary.md",
        "charts",
        "variants.csv",
    }

    assert main(command.split()) == 2
    assert "never overwrites" in capfd.readouterr().err
    assert result == json.loads(Path("run/result.json").read_text())


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_every_output_labels_generated_data_and_keeps_users_text_as_text(capsys):
    name = "=1+1<script>[bold]\x1b[2Jé.toml"
    Path(name).write_text("threads = 1")
    assert main(["compare", "job.py:bare", name, "--input-shape", "4x8", "--pairs", "1"]) == 0
    (run,) = Path("runs").iterdir()
    shown, page = capsys.readouterr().out, Page((run / "report.html").read_text())
    with (run / "variants.csv").open(encoding="utf-8-sig") as file:
        _, row = csv.DictReader(file)
    harmless = name.replace("\x1b", "\\x1b")
    for text in (shown, page.text):
        assert "data is generated" in text
        assert harmless in text
    assert "svg" in page.tags
    assert (run / "report.html").read_text().count("<script") == 1  # the page's own
    assert (row["name"], row["data"]) == (f"'{harmless}", "generated random inputs")
    assert float(row["speedup_low"]) < float(row["speedup"])
    assert str(run / "report.html") in shown


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("tuen resnet20", "Did you mean 'tune'"),
        ("tune resnet20 --bugdet 5", "Did you mean '--budget'"),
        ("tune resnet20 --budget -1", "above zero"),
        ("tune resnet20 --mode inference", "Did you mean 'infer'"),
        ("tune resnet20 --skip complie", "Did you mean 'compile'"),
        ("tune resnet20 --batch-size 0", "at least 1"),
        ("tune resnet20 --set amp=bf17", "Did you mean 'bf16'"),
        ("tune resnet2O", "Did you mean 'resnet20'"),
        ("tune torchvision:resnet181", "Did you mean 'resnet18'"),
        ("tune jobs.py:workload", "Did you mean job.py"),
        ("tune job.py", "job.py:FUNCTION"),
        ("tune job.py:worklaod", "Did you mean 'workload'"),
        ("tune no.such:thing", "unknown module 'no.such'"),
        ("tune job.py:nothing", "returned NoneType"),
        ("tune job.py:bare", "--input-shape"),
        ("tune job.py:bare --input-shape 4,9", "can't take input of 4×9"),
        ("tune job.py:workload --image-size 8", "--image-size doesn't apply"),
        ("tune job.py:bare --input-shape 4,8 --image-size 8", "--image-size doesn't apply"),
        ("tune job.py:bare --input-shape 4,8 --data generated", "--input-shape doesn't apply"),
        ("export resnet20 --mode train", "--mode train doesn't apply"),
        ("tune resnet20 --data nowhere", "data not found: nowhere"),
        ("tune resnet20 --weights none.pt", "weights file not found"),
        ("tune resnet20 --weights job.py", "not safetensors"),
        ("tune resnet20 --normalize imagenett", "Did you mean 'imagenet'"),
        ("tune resnet20 --device cuda:99", "--device cuda:99"),
        ("tune resnet20 --set engine=onnxruntime", "--mode infer only"),
        ("compare resnet20", "at least one variant"),
        ("compare resnet20 chanels_last=on", "Did you mean 'channels_last'"),
        ("compare resnet20 threads=many", "whole number"),
        ("compare resnet20 best.toml", "recipe file not found"),
        ("compare resnet20 --sweep batch_size", "knob=a,b,c"),
    ],
)
def test_bad_input_exits_2_with_the_cause(capfd, command, said):
    assert main([*command.split(), "--out", "run"]) == 2
    error = capfd.readouterr().err
    assert said in error
    assert "Traceback" not in error
    assert 'File "' not in error
    assert not Path("run").exists()


def test_an_error_in_the_users_code_shows_their_frames_only(capfd):
    assert main(["tune", "job.py:buggy"]) == 1
    error = capfd.readouterr().err
    assert 'job.py", line 13, in forward\n    return self.misspelt(x)' in error
    assert error.count('File "') == 1


def test_a_narrow_terminal_cuts_no_figure():
    figures = [f"{index}23.45 ms" for index in range(10)]
    table = Table([f"Column {index}" for index in range(10)], "r" * 10, [figures])
    console = Console(width=50, record=True)
    terminal.show(Document("", "", "", [], [Section("", [table])]), console)
    shown = console.export_text()
    assert all(figure in shown for figure in figures)


def test_knobs_are_listed_with_their_availability(capsys):
    assert main(["knobs", "--json", "--device", "cpu"]) == 0
    knobs = {knob["name"]: knob for knob in json.loads(capsys.readouterr().out)}
    assert knobs["threads"]["available"]
    assert not knobs["pin_memory"]["available"]
    assert main(["knobs", "--device", "cpu"]) == 0
    shown = capsys.readouterr().out
    assert all(name in shown for name in knobs)
    assert "unavailable: pin_memory needs a" in shown


@pytest.mark.parametrize(
    "content",
    [
        b'channels_last = "on"\nthreads = 2\ncompile = "max-autotune"',
        codecs.BOM_UTF8 + b'Channels-Last = true\r\nTHREADS = "2"\r\ncompile = "MAX_AUTOTUNE"\r\n',
        '# é\nchannels_last = 1\nthreads = 2\ncompile = "max-autotune"'.encode("utf-16"),
    ],
)
def test_recipe_files_as_people_save_them(content):
    Path("recipe.toml").write_bytes(content)
    assert resolve("recipe.toml") == {
        "channels_last": "on",
        "threads": 2,
        "compile": "max-autotune",
    }
