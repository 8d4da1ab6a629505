"""A hang or an error names its place, and a file is read rightly or refused by name."""

import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
from PIL import Image, features
from script_texts import script
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hotlap
from hotlap import BadInput, HotlapError, Workload
from hotlap.api import commands
from hotlap.data.image_files import ImageFiles
from hotlap.data.image_folders import read_image_folders
from hotlap.processes import hangs, workers
from hotlap.targets.weights import load_weights


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(hangs, "_LOOK_SECONDS", 0.1)
    monkeypatch.setattr(hangs, "_DUMP_SECONDS", 0.3)
    monkeypatch.setattr(workers, "_STILL_REPORTED_SECONDS", 1.0)
    monkeypatch.setattr(workers, "_STILL_HUNG_SECONDS", 2.0)


def dozing(*_):
    time.sleep(3600)  # dozes


class Stuck(Dataset):
    def __len__(self):
        return 8

    __getitem__ = dozing


@pytest.mark.parametrize("command", [hotlap.profile, hotlap.export, hotlap.tune])
def test_a_step_that_sleeps_for_ever_is_shown_by_its_line(command, impatient, capsys):
    in_loader = command is hotlap.profile
    data = DataLoader(Stuck(), num_workers=1) if in_loader else tiny.vectors()
    with pytest.raises(HotlapError, match=r"(?s)hung: it did nothing.*# dozes") as raised:
        command(Workload(tiny.Before(dozing), data), progress=False)
    assert "budget" not in str(raised.value)
    assert "# dozes" in capsys.readouterr().err  # long before it gives up


def test_a_script_that_spins_in_c_is_shown_by_its_line(monkeypatch):
    monkeypatch.setattr(commands, "patience", lambda *_: 2.0)
    monkeypatch.setattr(hangs, "_DUMP_SECONDS", 0.5)
    body = """
    for step, (x, y) in enumerate(DataLoader(data, 8)):
        update(x, y)
        if step == 12:
            sum(range(10**14))
    """
    with pytest.raises(HotlapError, match=r'(?s)hung: no answer.*träin.py", line.*sum\(range'):
        hotlap.profile(script(body, "träin.py"), progress=False)


def test_tune_advises_no_larger_budget_for_a_hang():
    late = workers.OutOfTime()
    assert "larger --budget" in commands._why_unmeasured(20, late)
    late.frames, late.still_seconds = "train.py, line 3", 9
    said = commands._why_unmeasured(20, late)
    assert "seems hung" in said and "line 3" in said and "--budget" not in said


def test_an_error_in_a_workload_names_the_layer_its_input_and_a_line():
    model = nn.Sequential(nn.Linear(8, 16), nn.Sequential(nn.ReLU(), nn.Linear(5, 3)))
    with pytest.raises(HotlapError) as raised:
        hotlap.profile(Workload(model, tiny.vectors()), progress=False)
    line = raised.traceback[0].lineno + 1
    assert "layer 1.1, Linear(in_features=5," in str(raised.value)
    assert f"given float32 [32, 16]; the Workload is made at {__file__}, line {line}" in str(
        raised.value
    )


def test_an_error_in_the_loss_names_the_loss_and_both_shapes():
    batch = torch.ones(4, 8), torch.ones(5, dtype=torch.int64)
    with pytest.raises(ValueError) as raised:
        hotlap.apply({}, Workload(tiny.mlp(), batch, nn.NLLLoss())).step(batch)
    assert "in the loss, given float32 [4, 3] and int64 [5]" in raised.value.__notes__[0]


@pytest.mark.parametrize("given", [{"loss": nn.MSELoss}, {"model": nn.Linear}, {"data": Stuck}])
def test_a_class_in_place_of_an_instance_is_named(given):
    ((name, kind),) = given.items()
    with pytest.raises(BadInput, match=rf"{name}={kind.__name__}\(\.\.\.\)"):
        Workload(**{"model": tiny.mlp(), "data": [], "optimizer": torch.optim.Adam, **given})


def read_tiff(values, dtype):
    Image.fromarray(np.array(values, dtype).reshape(2, 2)).save("deep.tif")
    return ImageFiles(["deep.tif"], 2)[0][..., 0].flatten().tolist()


def test_deep_tiffs_are_scaled_where_their_white_is_known():
    assert read_tiff([0, 0.2, 0.6, 1], np.float32) == [0, 51, 153, 255]
    assert read_tiff([0, 256, 32768, 65535], np.uint16) == [0, 1, 128, 255]


@pytest.mark.parametrize(
    ("last", "dtype"), [(900, np.float32), (-1, np.float32), (np.nan, np.float32), (9, np.int32)]
)
def test_other_deep_tiffs_are_refused_by_name(last, dtype):
    with pytest.raises(BadInput, match=r"deep\.tif holds .* 8 or 16"):
        read_tiff([0, 0, 1, last], dtype)


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
def test_avif_files_are_read():
    for name, grey in (("train/dark", 40), ("train/light", 200), ("val/dark", 40)):
        Path(name).mkdir(parents=True)
        Image.new("RGB", (8, 8), (grey,) * 3).save(f"{name}/one.AVIF")
    images = read_image_folders(Path(), None, 0).train.images
    assert [images[0].mean(), images[1].mean()] == pytest.approx([40, 200], abs=2)


def test_safetensors_whose_length_spells_pk_load():
    saved, loaded = tiny.mlp(), tiny.mlp()
    shortest = safetensors.torch.save(saved.state_dict(), {"pad": ""})
    missing = int.from_bytes(b"PK", "little") - int.from_bytes(shortest[:8], "little")
    safetensors.torch.save_file(saved.state_dict(), "weights", {"pad": "x" * missing})
    assert Path("weights").read_bytes().startswith(b"PK")
    load_weights(loaded, Path("weights"))
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())
