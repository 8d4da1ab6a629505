"""`hotlap diff`: it names what changed, and nothing that only drifted."""

import itertools
import json
import random
from collections import OrderedDict
from pathlib import Path

import pytest
import tiny
import torch
from msgspec.structs import replace
from test_cli import Page
from test_report import HARMLESS, HOSTILE, STORED, profile_of, read_csv, records
from tiny import Function
from torch import nn

from hotlap.cli import main
from hotlap.report.diff import diff_document
from hotlap.results.differences import differences
from hotlap.results.folder import write_record

TIMES = {f"{block}.{leaf}": 0.01 for block in "abc" for leaf in "xyz"}


def causes(before, after):
    found = differences(before, after, ("A", "B"))
    return [(row.path, row.change) for row in found.layers if row.change]


def changed(profile, paths, **figures):
    layers = [replace(each, **figures) if each.path in paths else each for each in profile.layers]
    return replace(profile, layers=layers)


def test_a_real_layer_whose_work_was_doubled_is_named(capsys):
    def save(name, run):
        middle = Function(run, inner=nn.Linear(32, 32))
        layers = OrderedDict(first=nn.Linear(8, 32), middle=middle, last=nn.Linear(32, 3))
        tiny.profile(nn.Sequential(layers), torch.randn(4, 8), "infer", out=name)

    save("old", lambda self, x: self.inner(x))
    save("new", lambda self, x: self.inner(self.inner(x)))
    assert main(["diff", "old", "new", "--json", "--out", "diff"]) == 0
    found = json.loads(capsys.readouterr().out)
    top, once = found["layers"][0], 2 * 4 * 32 * 32
    assert (top["path"], top["change"]) == ("middle.inner", "calls")
    assert (top["before"]["flops"], top["after"]["flops"]) == (once, 2 * once)
    assert found["after"]["forward_flops"] - found["before"]["forward_flops"] == once
    assert found == json.loads(Path("diff/diff.json").read_text())
    assert read_csv("diff/layer_changes.csv")[0]["flops_after"] == str(2 * once)
    assert "Layer middle.inner does 2.00× the FLOPs" in Path("diff/summary.md").read_text()
    assert Path("diff/charts/shares.png").exists()
    assert main(["diff", "old", "new", "--out", "old"]) == 2


@pytest.mark.parametrize("drift", [0.5, 1, 1.25, 3])
def test_drift_names_no_layer_and_hides_none(drift):
    noise = random.Random(0)
    drifted = {path: seconds * drift * noise.uniform(0.85, 1.15) for path, seconds in TIMES.items()}
    assert causes(profile_of(TIMES), profile_of(drifted)) == []
    drifted["b.y"] *= 2
    assert causes(profile_of(TIMES), profile_of(drifted)) == [("b.y", "time")]


def test_a_time_within_its_own_spread_is_not_named():
    stalled = changed(profile_of(TIMES | {"b.y": 0.02}), ["b.y"], own_forward_spread=0.5)
    assert causes(profile_of(TIMES), stalled) == []


def test_the_cause_is_named_and_not_its_parents_or_children():
    before = changed(profile_of(TIMES), TIMES, own_flops=100, forward_flops=100)
    wider = changed(before, ["b.y"], own_flops=200, forward_flops=200)
    assert causes(before, wider) == [("b.y", "flops")]
    assert causes(before, changed(before, ["c", "c.x", "c.y", "c.z"], calls=2)) == [("c", "calls")]
    assert causes(before, changed(before, ["", "a", "a.x"], parameters=5)) == [
        ("a.x", "parameters")
    ]
    assert causes(before, changed(before, ["a.z"], type="GELU")) == [("a.z", "type")]
    longer = profile_of(TIMES | {"d.x": 0.01, "d.y": 0.01})
    assert causes(profile_of(TIMES), longer) == [("d", "added")]
    assert causes(longer, profile_of(TIMES)) == [("d", "removed")]


def test_another_batch_size_is_a_setting_and_not_a_change_of_every_layer():
    before = changed(profile_of(TIMES), TIMES, own_flops=100)
    after = changed(before, TIMES, own_flops=200)
    after.step = replace(before.step, samples=2 * before.step.samples)
    after.job = replace(before.job, batch_size=999)
    assert causes(before, after) == []
    assert "→ 999" in diff_document(differences(before, after, ("A", "B"))).notes[0]


def test_it_warns_only_when_the_environments_differ():
    def notes(after):
        return " ".join(diff_document(differences(before, after, ("A", "B"))).notes)

    before = profile_of(TIMES)
    packages = before.environment.packages | {"torch": "99.0"}
    elsewhere = replace(before.environment, cpu="Other CPU", packages=packages)
    assert "environments differ" not in notes(before)
    warned = notes(replace(before, environment=elsewhere))
    assert all(words in warned for words in ("environments differ", "→ Other CPU", "→ 99.0"))


def test_any_two_kinds_of_run_can_be_compared():
    for before, after in itertools.product(records().values(), repeat=2):
        doubled = replace(after, job=replace(after.job, parameters=2 * before.job.parameters))
        found = differences(before, doubled, ("A", "B"))
        assert (found.layers is not None) == (before.kind == after.kind == "profile")
        assert "parameters +100.0%" in diff_document(found).answer


def test_speed_ups_of_two_comparisons_are_matched_by_name():
    before = records()["compare"]
    found = differences(before, replace(before, variants=before.variants[1:]), ("A", "B"))
    rows = [(row.name, row.before.value, row.after and row.after.value) for row in found.variants]
    assert rows == [("mine", 1.5, None), ("batch_size=4", 0.5, 0.5)]


def test_users_text_stays_text(tmp_path, capsys):
    write_record(tmp_path, records(HOSTILE)["profile"])
    assert main(["diff", str(STORED / "profile"), ".", "--out", "diff"]) == 0
    page = Page(Path("diff/report.html").read_text())
    assert "\x1b" not in capsys.readouterr().out
    assert HARMLESS in page.text
    assert "img" not in page.tags
    assert f"'{HARMLESS}" in [row["path"] for row in read_csv("diff/layer_changes.csv")]


def test_a_missing_run_is_bad_input(capsys):
    Path("before").mkdir()
    assert main(["diff", "befor", "before"]) == 2
    assert "Did you mean before" in capsys.readouterr().err
