"""What hotlap learns of a job before it measures: its imports, its length and its knobs' names."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from greenlet import greenlet

import hotlap
from hotlap.knobs import registry
from hotlap.knobs.names import knob_names
from hotlap.processes.preloading import leading_imports
from hotlap.scripts.length import planned_steps


def test_the_names_read_from_the_source_are_the_knobs():
    own = [name for name, knob in registry.all_knobs().items() if "hotlap." in knob.__module__]
    assert knob_names() == sorted(own)


@pytest.mark.parametrize(
    "words",
    [
        ["compare", "resnet20", "chanels_last=on"],
        ["compare", "resnet20", "--sweep", "chanels_last=on,off"],
        ["tune", "resnet20", "--skip", "amp,chanels-last"],
        ["profile", "resnet20", "--set", "chanels_last=on"],
        ["run", "job.py", "--set", "chanels_last=on"],
    ],
)
def test_a_misspelt_knob_is_reported_without_importing_torch(words):
    Path("job.py").write_text("print('ran')")
    code = f"import sys; sys.modules['torch'] = None; from hotlap.cli import main; main({words})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "channels_last" in done.stderr and "Traceback" not in done.stderr
    assert not done.stdout


def test_a_job_waits_only_for_the_imports_that_its_recipe_needs():
    Path("job.py").write_text("import sys, torch; torch.nn.Linear(1, 1); print(*sys.modules)")
    command = [sys.executable, "-m", "hotlap", "run", "job.py", "--set", "cache=on"]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "hotlap.knobs.loader.cache" in modules
    assert not modules & {"torch._dynamo", "hotlap.knobs.tokens.padding", "rich.console"}


@pytest.mark.parametrize(
    ("folder", "first", "is_hastened"),
    [("site-packages", "", True), ("own", "", False), ("site-packages", "gc.freeze()", False)],
)
def test_full_collections_are_spared_only_while_a_library_is_imported(folder, first, is_hastened):
    Path(folder).mkdir()
    Path(folder, "large.py").write_text("lasting = [[] for _ in range(300_000)]")
    code = f"""
        import gc, sys
        from hotlap.scripts.quick_imports import hasten_imports
        sys.path.append({folder!r})
        over = []
        hasten_imports(lambda: bool(over))
        {first}
        before = gc.get_stats()[2]["collections"]
        import large
        print(gc.get_stats()[2]["collections"] == before, gc.get_freeze_count() > 0)
        over.append(gc.collect()), gc.collect()
        print(gc.callbacks)
    """
    said = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True)
    assert said.split() == [str(is_hastened), str(bool(first)), "[]"]


def test_only_imports_that_come_before_any_effect_are_preloaded():
    Path("model.py").write_text("import timm\nclass Net: pass\n")
    Path("pandas.py").write_text("")
    Path("job.py").write_text(
        '"""Doc."""\nimport os, pandas, wandb\nSIZE = 3\nfrom model import Net\n'
        "from transformers import AutoModel\nos.environ['HF_HOME'] = 'here'\nimport datasets\n"
    )
    assert leading_imports(Path("job.py")) == ["timm", "transformers", "transformers.AutoModel"]
    Path("model.py").write_text("import os\nos.environ['HF_HOME'] = 'here'\n")
    assert leading_imports(Path("job.py")) == []


LOOPS = {
    "for epoch in range(1, EPOCHS + 1):\n for i, x in enumerate(data):\n  step()": True,
    "def train(rows):\n for x in rows:\n  step()\nfor _ in range(EPOCHS):\n train(data)": True,
    "for at in range(0, len(data), 4):\n print(step())\nfor x in data:\n print(x)": True,
    "outputs = [step() for x in data]": True,
    "for _ in range(2):\n step()\nfor x in data:\n step()": False,
    "def train():\n for x in data:\n  step()\ntrain()\ntrain()": False,
    "for x in data:\n step()\n if x == 4:\n  break": False,
    "while data:\n data.pop()\n step()": False,
    "for x in iter(data):\n step()": False,
}


@pytest.mark.parametrize(("source", "is_known"), LOOPS.items())
def test_a_scripts_length_is_the_true_one_or_unknown(source, is_known):
    Path("job.py").write_text(source)
    found = []

    def step():
        found.append(planned_steps(sys._getframe(1), None))

    names = {"step": step, "data": list(range(10)), "EPOCHS": 3}
    code = compile(source, str(Path("job.py").absolute()), "exec")
    greenlet(exec).switch(code, names)  # with no frames above it, as in a worker
    assert found[0] == (len(found) if is_known else None)


@pytest.mark.alone
def test_tune_reads_a_scripts_length_and_reports_the_time_saved():
    Path("job.py").write_text(
        textwrap.dedent("""
        import time, torch
        from torch import nn
        from torch.utils.data import DataLoader

        class Slow(nn.Linear):
            def forward(self, x):
                time.sleep(0.02 * torch.get_num_threads() ** 2)
                return super().forward(x)

        torch.set_num_threads(2)
        model = Slow(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = DataLoader(torch.randn(800, 4), 4)
        for epoch in range(5):
            for index, x in enumerate(loader):
                model(x).square().mean().backward()
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        """)
    )
    others = registry.all_knobs().keys() - {"threads"}
    result = hotlap.tune("job.py", skip=others, progress=False)
    record = result.to_dict()
    assert (result.recipe, record["job_steps"]) == ({"threads": 1}, 500)
    assert record["best"]["saved_seconds"] == pytest.approx(500 * 2 * 0.06, rel=0.3)
    assert "cut the whole job from about" in " ".join(str(result).split())
