"""`make bench-gpu`, in its small form on the CPU."""

import importlib
import json
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from hotlap.knobs import registry

BENCH = Path(__file__).resolve().parent.parent / "benchmarks" / "gpu"
MODULES = ("main", "cases", "measuring", "searching", "tables", "turns")
MARKERS = ("training", "others", "recipes")

# A job without torch. It notes its id at each step, and misbehaves as its flag says.
STAND_IN = """
import itertools, os, sys, time
way = sys.argv[sys.argv.index("--by-hand") + 1] if "--by-hand" in sys.argv else "plain"
print("a library's greeting", flush=True)
for step in itertools.count(1):
    if way == "hangs":
        time.sleep(600)
    if (way, step) in (("crashes", 1), ("crashes-later", 5)):
        sys.exit("out of memory")
    time.sleep(0.05)
    with open("steps.txt", "a") as steps:
        print(way, os.getpid(), file=steps)
    print(f"step {step} loss {1 / step}", flush=True)
"""


@pytest.fixture
def bench(monkeypatch):
    """Its modules have common names, so they are forgotten afterwards."""
    monkeypatch.syspath_prepend(BENCH)
    yield SimpleNamespace(**{name: importlib.import_module(name) for name in MODULES})
    for name in (*MODULES, "recording"):
        del sys.modules[name]


@pytest.fixture
def page():
    sections = "".join(f"<!-- {name} -->\nold\n<!-- /{name} -->\n" for name in MARKERS)
    Path("page.md").write_text(f"Prose.\n{sections}")
    return Path("page.md")


@pytest.fixture
def stand_in(bench, monkeypatch):
    """It takes the place of two cases' jobs."""
    Path("job.py").write_text(STAND_IN)
    for name in ("resnet50", "bert"):
        case = bench.cases.Case(name, name, Path("job.py"), "", "", ("works", "crashes"))
        monkeypatch.setitem(bench.cases.CASES, name, case)


def cells(page, marker, title):
    section = page.read_text("utf-8").split(f"<!-- {marker} -->")[1].split("<!--")[0]
    row = next(line for line in section.splitlines() if line.startswith(f"| {title}"))
    return [cell.strip() for cell in row.strip("|").split("|")]


def prose(page):
    return " ".join(page.read_text("utf-8").split())


@pytest.mark.parametrize("name", ["resnet50", "convnext", "resnet20", "bert", "gpt2", "resnet18"])
def test_each_job_prints_its_lines_plain_and_by_hand(bench, monkeypatch, capsys, name):
    _, settings = bench.main.parse(["--small", "--device", "cpu"])
    case, results = bench.cases.CASES[name], []
    steps = 6 if name == "gpt2" else 3
    torch.set_num_threads(1)
    for _, job, *arguments in bench.cases.rivals(case, settings).values():
        monkeypatch.setattr(sys, "argv", [job, *arguments, "--steps", str(steps)])
        runpy.run_path(job, run_name="__main__")
        word, step, _, value = capsys.readouterr().out.splitlines()[-1].split()
        assert (word, int(step)) == ("step", steps)
        results.append(float(value))
    assert len(results) > 1 and all(map(math.isfinite, results))
    if case.by_hand and case.mode == "train":
        assert results[1] == pytest.approx(results[0], rel=0.25)


def test_scripts_take_turns_and_a_failure_costs_only_its_own_figure(bench):
    Path("job.py").write_text(STAND_IN)
    ways = ["first", "second", "crashes", "crashes-later", "hangs"]
    commands = {way: [sys.executable, "job.py", "--by-hand", way] for way in ways}
    measured = bench.turns.take_turns(commands, Path(), rounds=3, patience=5)

    assert {way: measured[way].get("failure") for way in ways} == {
        "first": None,
        "second": None,
        "crashes": "ended with code 1",
        "crashes-later": "ended with code 1",
        "hangs": "not ready in 5 s",
    }
    assert "out of memory" in Path("crashes.log").read_text()
    steps = [line.split() for line in Path("steps.txt").read_text().splitlines()]
    for way in ("first", "second"):
        assert len(measured[way]["seconds"]) == 3
        assert measured[way]["lines"][:2] == [[1, 1.0], [2, 0.5]]
        # Two lines to get warm and two a turn. Left running, it would have made over 60.
        assert 8 <= sum(name == way for name, _ in steps) < 20
    assert not any(psutil.pid_exists(int(pid)) for _, pid in steps)


def test_a_case_is_tuned_timed_and_kept_and_its_tables_need_no_gpu(bench, page, monkeypatch):
    # With nothing to try the search ends at once. A short budget would fail on a busy machine.
    nothing = "--skip", ",".join(registry.all_knobs())
    monkeypatch.setattr(bench.searching, "hotlap", lambda *a: bench.cases.hotlap(*a, *nothing))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # side by side, idle threads would spin
    empty, places = page.read_text(), ["--work", "work", "--page", str(page)]
    small = ["--small", "--device", "cpu", "--rounds", "2"]
    assert bench.main.main(["resnet20", "--together", *small, *places]) == 0
    kept = Path("work/resnet20.json").read_text()
    variants = json.loads(kept)["variants"]
    assert {name: len(each["seconds"]) for name, each in variants.items()} == {
        "plain": 2,
        "eager": 2,
        "hotlap": 2,
    }
    assert variants["hotlap"]["command"][2:4] == ["hotlap", "run"]
    assert Path("work/resnet20/tune/recipe.toml").exists()
    assert cells(page, "recipes", "resnet20")[1] == "none (budget 240 s)"
    for words in ("Prose.", "Weights are random and data is generated", "shared the machine"):
        assert words in prose(page)

    written = page.read_text("utf-8")
    page.write_text(empty)
    command = [sys.executable, BENCH / "main.py", "resnet20", *places]
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert page.read_text("utf-8") == written
    assert Path("work/resnet20.json").read_text() == kept


def test_a_failed_search_costs_only_hotlaps_cell(bench, stand_in, page, monkeypatch):
    monkeypatch.setattr(bench.cases, "HOTLAP", [sys.executable, "-c", "raise SystemExit('no')"])
    options = ["--device", "cpu", "--rounds", "2", "--page", str(page)]
    assert bench.main.main(["resnet50", "bert", "--together", *options]) == 0
    for name in ("resnet50", "bert"):
        _, plain, by_hand, ours, lead = cells(page, "training", name)
        assert plain.endswith(" ms")
        assert by_hand.endswith("× (works), ended with code 1 (crashes)")
        assert (ours, lead) == ("the search failed", "–")
    assert "geometric mean" not in prose(page)


def test_a_given_recipe_is_not_searched_for(bench, stand_in, page):
    options = ["--device", "cpu", "--rounds", "2", "--page", str(page)]
    assert bench.main.main(["bert", "--set", "threads=1", *options]) == 0
    assert cells(page, "recipes", "bert")[1] == "`threads=1` (given, not found)"
    assert cells(page, "training", "bert")[3].endswith("×**")
    assert not Path("runs/bench-gpu/bert/tune").exists()


def test_the_tables_compare_hotlap_with_the_better_by_hand(bench, page):
    def keep(name, by_hand, **times):
        variants = {
            way: {"seconds": [time] * 2, "startup": 9, "lines": [[5, 2.0], [10, time]]}
            for way, time in times.items()
        }
        variants["hotlap"]["lines"].append([15, 0.0])
        case = {"name": name, "small": False, "by_hand": by_hand, "variants": variants}
        case["search"] = {"recipe": {"amp": "bf16"}, "budget": 240}
        case |= {"cold": ["hotlap"], "machine": {"gpu": "G", "cores": 16, "versions": {}}}
        Path(f"{name}.json").write_text(json.dumps(case))

    keep("resnet50", ["a", "b"], plain=0.8, a=0.4, b=0.2, hotlap=0.1)
    keep("bert", ["a", "b"], plain=0.8, a=0.2, b=0.8, hotlap=0.4)
    keep("gpt2", ["a"], plain=0.8, a=0.8, hotlap=0.008)
    keep("resnet18", [], plain=0.01, hotlap=0.005, **{"one-thread": 1.0})
    assert bench.main.main(["bert", "--work", ".", "--page", str(page)]) == 0

    speeds = ["800 ms", "2.00× (a), 4.00× (b)", "**8.00×**", "2.00× (2.00–2.00)"]
    assert cells(page, "training", "ResNet-50")[1:] == speeds
    assert cells(page, "training", "BERT")[4] == "0.50× (0.50–0.50)"
    assert "over 2 of the 4 jobs, hotlap is **4.00×** as fast as plain" in prose(page)
    assert "hotlap is **1.00×** as fast as the better by hand" in prose(page)
    assert cells(page, "others", "ResNet-18")[1:5] == [
        "1,000 ms",
        "10.0 ms",
        "100.00×",
        "**200.00×**",
    ]
    assert cells(page, "recipes", "ResNet-50")[2:] == [
        "9 s / 9 s / 9 s (cold)",
        "0.800 / 0.200 / 0.100 at step 10",
    ]
    assert "Of 2 replies, 2 / 2 / 1 have" in cells(page, "recipes", "GPT-2")[3]
    assert "on G with 16 cores" in prose(page)
