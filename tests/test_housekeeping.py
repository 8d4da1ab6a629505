"""The time in a script's own lines, and the knob that makes housekeeping cheap."""

import gc
import traceback

import pytest
import torch
from script_texts import script

import hotlap
from hotlap.knobs.base import Context
from hotlap.knobs.process.housekeeping import Housekeeping, Thinned, Tracebacks
from hotlap.machine.chores import CHORES

BUSY = """
import gc
def get_batch():
    time.sleep(0.02)
    return data[:8]
gc.freeze()
# Through eval, so that the time is in none of the script's other lines.
gc.callbacks.append(eval("lambda _, info: info['generation'] == 2 and time.sleep(0.01)"))
for step in range(100_000):
    loss = update(*get_batch())
    gc.collect()
    print(step, time.sleep(0.01))
"""


@pytest.mark.alone
def test_profile_names_the_lines_and_what_to_do():
    torch.set_num_threads(1)
    record = hotlap.profile(script(BUSY), steps=3, progress=False).to_dict()
    seconds = {}
    for line in record["lines"]:
        seconds[line["kind"]] = seconds.get(line["kind"], 0) + line["seconds"]
    assert seconds["data"] == pytest.approx(0.02, rel=0.35)
    assert seconds["logging"] == pytest.approx(0.01, rel=0.35)
    assert seconds["gc.collect"] == pytest.approx(0.02, rel=0.35)
    assert record["phases"]["data"] == pytest.approx(0.02, rel=0.35)
    assert record["phases"]["other"] == pytest.approx(0.03, rel=0.5)
    findings = {each["code"]: each for each in record["findings"]}
    assert findings["housekeeping"]["recipe"] == "housekeeping=on"
    assert findings["housekeeping"]["share"] == pytest.approx(0.4, abs=0.15)
    assert "train.py:" in findings["script-data"]["evidence"] and "script-logging" in findings


class Garbage:
    """A collection takes a second."""

    def __init__(self):
        self.now = self.held = self.collections = 0
        self.thinned = Thinned(self.collect, lambda: self.now, lambda: self.held)

    def collect(self):
        self.now, self.held, self.collections = self.now + 1, 0, self.collections + 1
        return 7


def test_collections_are_thinned_out_but_not_dropped():
    garbage = Garbage()
    for _ in range(1000):
        garbage.now += 1
        assert garbage.thinned() in (0, 7)
    assert 10 <= garbage.collections <= 13
    assert garbage.thinned() == 7, "a call from another line is no routine"


def test_memory_that_grows_is_collected_at_once():
    garbage = Garbage()
    for _ in range(100):
        garbage.held += 30 * 2**20
        garbage.thinned()
        assert garbage.held < 64 * 2**20


def test_the_cheap_traceback_has_the_same_text():
    cheap = Tracebacks(traceback.format_stack)
    for _ in range(2):
        ours, theirs = (each() for each in (cheap, traceback.format_stack))
        assert ours == theirs


def test_anomaly_mode_still_raises_its_alarm(tmp_path, monkeypatch):
    for owner, attribute in CHORES.values():
        monkeypatch.setattr(owner, attribute, getattr(owner, attribute))
    knob = Housekeeping("on", Context("train", torch.device("cpu"), tmp_path))
    knob.on_process()
    assert knob.read_back().startswith("no effect")
    with torch.autograd.set_detect_anomaly(True):
        loss = (torch.zeros(1, requires_grad=True).sqrt() * 0).sum()
        with pytest.warns(match=r"\.sqrt\(\) \* 0"), pytest.raises(RuntimeError, match="nan"):
            loss.backward()
    gc.collect()
    assert "gc.collect ran in" in knob.read_back() and "anomaly" in knob.read_back()


def test_a_helper_that_the_steps_share_still_collects_when_called_from_elsewhere():
    ran = []
    collect = Thinned(lambda: ran.append(1), clock=iter(range(1000)).__next__, held=lambda: 0)

    def clean_up():
        collect()

    for _ in range(5):
        clean_up()
    assert len(ran) == 2
    clean_up()
    assert len(ran) == 3
