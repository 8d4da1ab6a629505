"""The lines to change in a script, and the patch: applied with `patch`, and then run."""

import os
import runpy
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from greenlet import greenlet
from script_texts import script

import hotlap
from hotlap.scripts.applier import Applier
from hotlap.scripts.edits import script_edits
from hotlap.scripts.held_loop import HeldLoop
from hotlap.scripts.landmarks import landmarks_of
from hotlap.scripts.patch_file import script_patch
from hotlap.scripts.source import CannotEdit, Source
from hotlap.scripts.step_finder import StepFinder

# What each script saw for itself while it ran.
SPY = """
seen = set()
def spy(module, args, output):
    seen.add(output.dtype)
def collate(rows):
    assert bool(torch.utils.data.get_worker_info()) == (os.environ.get("PATCHED") == "yes")
    return torch.utils.data.default_collate(rows)
model[0].register_forward_hook(spy)
"""
OWN_LOOP = """
def train(net, loader):
    for x, y in loader:
        optimizer.zero_grad()
        output = net(
            x
        )
        assert output.dtype == torch.float32
        criterion(output, y).backward()
        optimizer.step()

torch.set_num_threads(2)
if __name__ == "__main__":
    loader = DataLoader(first(24), 8, num_workers=0, collate_fn=collate)  # café
    for epoch in range(1):
        train(model, loader)
    used = optimizer"""
ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator()
loader = DataLoader(first(24), 8, collate_fn=collate)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for x, y in loader:
    accelerator.backward(criterion(model(x), y))
    optimizer.step()
used = optimizer
"""
LIGHTNING = """
import lightning as L
del optimizer
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch):
        return criterion(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(Module(), DataLoader(first(24), 8, collate_fn=collate))
used = trainer.optimizers[0]
"""
TRAINER = """
from transformers import Trainer, TrainingArguments
del optimizer
class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = model
    def forward(self, x, labels):
        return {"loss": criterion(self.net(x), labels)}
trainer = Trainer(
    Classifier(),
    TrainingArguments(
        "out",
        max_steps=3,
        optim="adamw_torch",
        save_strategy="no",  # a comment
    ),
    collate,
    [{"x": x, "labels": y} for x, y in first(24)],
)
trainer.train()
used = trainer.optimizer
"""
RECIPE = {"amp": "bf16", "workers": 1, "fused_optimizer": "on", "threads": 1}


def forget_accelerator():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def fresh_frameworks():
    forget_accelerator()
    with mock.patch.dict(os.environ):
        yield
    forget_accelerator()


def looked_at(name):
    """The situation and the landmarks, as a trial finds them after two steps."""
    loop = HeldLoop(Applier({}, "train", Path(), pytest.fail))
    loop.finder = StepFinder(loop.applier, loop)
    loop._loop = greenlet(lambda: runpy.run_path(str(Path(name).absolute()), run_name="__main__"))
    with ExitStack() as stack:
        loop.finder.attach(stack)
        for _ in range(3):
            loop._resume()
        loop.refresh()
        found = loop.situation, landmarks_of(loop)
        while not loop._loop.dead:
            loop._resume()
    forget_accelerator()
    return found


def apply(patch):
    subprocess.run(["patch", "-d", patch.folder, "-p1"], input=patch.diff.encode(), check=True)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (OWN_LOOP, "give the DataLoader num_workers=1"),
        (ACCELERATE, 'give Accelerator mixed_precision="bf16"'),
        (LIGHTNING, 'give Trainer precision="bf16-mixed"'),
        (TRAINER, "give TrainingArguments dataloader_num_workers=1, "),
    ],
    ids=["own loop", "accelerate", "lightning", "trainer"],
)
def test_a_patched_script_runs_as_the_recipe_says(body, said, monkeypatch):
    name = script(SPY + body, "my train.py")
    situation, found = looked_at(name)
    # A model that is made in the statement that trains it leaves no place for lines before that.
    recipe = {key: RECIPE[key] for key in RECIPE if key != "threads" or body != LIGHTNING}
    lines = script_edits(recipe, situation, found)
    assert said in lines
    assert ("autocast" in lines) == (body == OWN_LOOP)
    apply(script_patch(recipe, situation, found))
    assert "hotlap" not in Path(name).read_text()
    monkeypatch.setenv("PATCHED", "yes")
    torch.set_num_threads(2)
    names = runpy.run_path(name, run_name="__main__")
    assert (names["seen"], names["used"].defaults["fused"]) == ({torch.bfloat16}, True)
    assert torch.get_num_threads() == recipe.get("threads", 2)


def test_lines_for_the_model_go_before_the_loop_and_keep_a_files_line_ends():
    path = Path(
        script("""
        def main():
            net = nn.Conv2d(3, 4, 3)
            sgd = torch.optim.SGD(net.parameters())
            for _ in range(3):
                output = net(input=torch.ones(2, 3, 8, 8))
                output.sum().backward()
                sgd.step()
            return output, net
        del optimizer
        output, net = main()
        """)
    )
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    situation, found = looked_at(path)
    assert "net.compile()" in script_edits({"compile": "on"}, situation, found)
    apply(script_patch({"channels_last": "on"}, situation, found))
    names = runpy.run_path(str(path))
    assert names["output"].is_contiguous(memory_format=torch.channels_last)
    assert len(names["net"]._forward_pre_hooks) == 1
    assert path.read_bytes().count(b"\n") == path.read_bytes().count(b"\r\n")


@pytest.mark.parametrize(
    ("made", "recipe"),
    [
        ("torch.optim.SGD(model.parameters(), foreach=True)", {"fused_optimizer": "on"}),
        ("(lambda kind: kind(model.parameters()))(torch.optim.SGD)", {"fused_optimizer": "on"}),
        ("torch.optim.SGD(model.parameters())", {"amp": "fp16"}),
        ("torch.optim.SGD(model.parameters())", {"housekeeping": "on"}),
    ],
)
def test_what_has_no_safe_plain_form_is_patched_in_as_a_recipe(made, recipe, monkeypatch):
    name = script("for x, y in DataLoader(first(24), 8): update(x, y)")
    text = Path(name).read_text().replace("torch.optim.SGD(model.parameters(), lr=0.1)", made)
    Path(name).write_text(text)
    apply(script_patch(recipe, *looked_at(name)))
    used = []
    monkeypatch.setattr(hotlap, "use", lambda *args, mode: used.append((*args, mode)))
    runpy.run_path(name)
    assert used == [("{}={}".format(*recipe.popitem()), "train")]


@pytest.mark.parametrize(
    "call",
    [
        "f()",
        "f(1,)",
        "f((1))",
        "f('é', a=(0), b=2)",
        "f(\n  1  # one)\n)",
        "f(\n  1,\n)",
        "f(**{'a': 0} if f else {})",
        "f(f(0)[0])",
    ],
)
def test_a_keyword_is_set_however_the_call_is_written(call):
    def result():
        names = runpy.run_path("call.py", {"f": lambda *args, **kwargs: (args, kwargs)})
        return names["result"]

    Path("call.py").write_text(f"result = {call}", "utf-8")
    args, kwargs = result()
    source = Source(Path("call.py").read_bytes())
    source.set_keywords(source.tree.body[0].value, {"a": "5"}, 1)
    subprocess.run(["patch", "-p1"], input=source.diff("call.py").encode(), check=True)
    assert result() == (args, kwargs | {"a": 5})


@pytest.mark.parametrize("call", ["f(*x)", "f(1, 2)", "f(**x, **y)", "f(x for x in y)", "f(f())"])
def test_a_call_that_might_break_is_left_alone(call):
    source = Source(call.encode())
    with pytest.raises(CannotEdit):
        source.set_keywords(source.call_at(1, "f"), {"a": "5"}, 1)
