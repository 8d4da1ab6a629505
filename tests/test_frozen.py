"""`frozen=cached` against a twin of the same model that has no recipe."""

import copy
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from hotlap.errors import BadInput, Rejected
from hotlap.frozen import digests, rules
from hotlap.knobs.base import NO_EFFECT, Context
from hotlap.knobs.reuse.frozen import Frozen, prevented
from hotlap.knobs.settings import Settings
from hotlap.knobs.situation import Situation
from hotlap.profiling.operator_times import OperatorClock
from hotlap.runners.runner import Runner
from hotlap.targets.models import freeze_backbone
from hotlap.trials import checks
from hotlap.trials.reference import record
from hotlap.workload import Workload

IMAGES = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
FIRST, LATER = ([0, 1, 2, 3], [4, 5, 6, 7]), ([5, 0, 3, 7], [2, 4, 6, 1])


class Net(nn.Module):
    """As a ResNet, its frozen part is no submodule."""

    def __init__(self, between=lambda self, x: x):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.drop, self.conv2 = nn.Dropout(), nn.Conv2d(4, 4, 3, padding=1)
        self.fc, self.between, self.scale = nn.Linear(4, 3), between, 1.0
        self.eval().requires_grad_(False).fc.requires_grad_(True)

    def forward(self, x):
        x = self.between(self, self.bn1(self.conv1(x)).relu_())
        out = self.conv2(self.drop(x))
        out += x
        return self.fc(F.adaptive_avg_pool2d(out * self.scale, 1).flatten(1))


class Pair:
    def __init__(self, model, inputs=lambda rows: (IMAGES[rows],), **others):
        self.model, self.twin, self.inputs, self.said = model, copy.deepcopy(model), inputs, []
        context = Context("train", torch.device("cpu"), Path())
        context.on_fall_back = lambda _, message: self.said.append(message)
        self.settings = Settings({"frozen": "cached", **others}, context)
        self.settings.on_process()
        self.settings.on_model(model)
        self.knob = next(each for each in self.settings.knobs if isinstance(each, Frozen))

    @property
    def hits(self):
        return sum(each.hits for each in self.knob._models)

    def both(self, change):
        for model in (self.model, self.twin):
            change(model)

    def agree(self, *batches):
        for rows in batches or (*FIRST, *LATER):
            found = []
            for model in (self.model, self.twin):
                torch.manual_seed(0)
                model.zero_grad()
                output = model(*self.inputs(rows))
                if getattr(output, "requires_grad", False):
                    output.square().sum().backward()
                found.append((output, [weight.grad for weight in model.parameters()]))
            torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
        return self


def convolutions_in(work):
    with torch.profiler.profile() as profile:
        work()
    return sum(event.name == "aten::_convolution" for event in profile.events())


def test_a_shuffled_epoch_runs_no_frozen_layer():
    pair = Pair(Net()).agree()
    assert pair.hits == 2 and not pair.said
    assert convolutions_in(lambda: pair.twin(IMAGES[[7, 1, 2, 0]])) == 2
    assert convolutions_in(lambda: pair.model(IMAGES[[7, 1, 2, 0]])) == 0


def test_samples_are_shared_between_batch_sizes():
    pair = Pair(Net()).agree([0, 1, 2, 3], [4, 5, 6], [6, 0, 2], [4, 1, 5, 3], [7], [7, 0, 1])
    assert pair.hits == 2


def edit_one_value(model):
    model.conv2.weight.data[0, 0, 1, 1] += 1


CHANGES = {
    "thawing": lambda model: model.conv2.requires_grad_(True),
    "training mode": lambda model: model.train(),
    "dropout alone": lambda model: model.drop.train(),
    "loading": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
    "an edit through .data": edit_one_value,
    "an edit through NumPy": lambda model: model.conv1.bias.numpy().fill(1),
    "new memory": lambda model: setattr(model.conv1.bias, "data", torch.ones(4)),
    "statistics": lambda model: model.bn1.running_mean.add_(1),
    "an attribute": lambda model: setattr(model, "scale", 2.0),
    "a layer's setting": lambda model: setattr(model.bn1, "eps", 0.5),
    "another layer": lambda model: setattr(model, "bn1", nn.Tanh()),
    "a hook": lambda model: model.conv1.register_forward_hook(lambda _, __, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_followed(change):
    pair = Pair(Net()).agree()
    pair.both(CHANGES[change])
    pair.agree(*LATER, *FIRST, *LATER)
    pair.both(nn.Module.eval)
    pair.agree()
    torch.testing.assert_close(pair.model.state_dict(), pair.twin.state_dict())


def test_changed_weights_are_reported_once_and_cached_anew():
    pair = Pair(Net()).agree()
    for _ in range(2):
        pair.both(edit_one_value)
        pair.agree()
    assert pair.said == ["drops what it has cached: `conv2.weight` has changed"]
    assert pair.hits == 6


def edit_through_numpy(self, x):
    x.numpy()[:, 0] += 1
    return x


def edit_a_weight(self, x):
    self.conv1.bias.add_(0.1)
    return x


def edit_a_part(self, x):
    x[:, :2].mul_(3)
    return x


BETWEEN = {
    "batch mean": lambda self, x: x - x.mean(0),
    "largest of all": lambda self, x: x.clamp(min=x.max() - 1),
    "neighbours": lambda self, x: x + x.roll(1, 0),
    "softmax over samples": lambda self, x: x.softmax(0),
    "similarities": lambda self, x: (x.flatten(1) @ x.flatten(1).T @ x.flatten(1)).view_as(x) / 99,
    "first sample": lambda self, x: x + x[0],
    "swapped halves": lambda self, x: torch.cat([x[2:], x[:2]]),
    "samples as channels": lambda self, x: x.transpose(0, 1) + x,
    "place in the batch": lambda self, x: x * torch.arange(len(x)).view(-1, 1, 1, 1),
    "noise": lambda self, x: x + torch.randn_like(x),
    "item": lambda self, x: x * x.sum().item() / 99,
    "tolist": lambda self, x: torch.tensor(x.tolist()),
    "tensor of elements": lambda self, x: x * torch.tensor([x[1, 0, 0, 0], x[0, 1, 2, 3]]).sum(),
    "printing": lambda self, x: x * sum(map(ord, str(x))) / 1e4,
    "deep copy": lambda self, x: copy.deepcopy(x),
    "numpy": edit_through_numpy,
    "edit of a weight": edit_a_weight,
    "edit of a part": edit_a_part,
    "sparse": lambda self, x: x.to_sparse().to_dense(),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_whatever_the_model_does_with_its_frozen_values(between):
    Pair(Net(BETWEEN[between])).agree(*FIRST, *LATER, *FIRST, *LATER)


def test_a_hook_added_later_gets_true_values():
    pair, seen = Pair(Net()).agree(), []
    pair.both(lambda m: m.conv1.register_forward_hook(lambda _, __, out: seen.append(out)))
    pair.agree(*LATER, *FIRST)
    assert len(seen) == 8
    torch.testing.assert_close(seen[0::2], seen[1::2])


def test_edits_of_the_input_and_of_a_cached_output():
    class Backbone(nn.Conv2d):
        def forward(self, x):
            out = super().forward(x)
            x.zero_()
            return out

    pair = Pair(Backbone(3, 2, 1).requires_grad_(False))
    for rows in (*FIRST, *LATER):
        pair.model(IMAGES[rows]).mul_(0)
    assert pair.agree().hits == 6


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_validation_and_teachers_that_were_never_frozen(context):
    pair = Pair(Net().requires_grad_(True))
    with context():
        assert pair.agree().hits == 2
    pair.agree()


def test_autocast_has_its_own_entries():
    pair = Pair(Net()).agree()
    with torch.autocast("cpu"):
        pair.agree(*FIRST, *FIRST)
    assert pair.agree().hits == 8


def test_an_input_that_needs_its_gradient():
    pair = Pair(Net()).agree()
    found = []
    for model in (pair.model, pair.twin):
        images = IMAGES[:4].clone().requires_grad_()
        found.append(torch.autograd.grad(model(images).sum(), images))
    torch.testing.assert_close(*found)


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.table, self.head, self.dim = nn.Embedding(20, 8), nn.Linear(8, 2), int(batch_first)
        self.eval().requires_grad_(False).head.requires_grad_(True)

    def forward(self, ids, mask):
        x = self.table(ids).movedim(1, self.dim)
        return self.head(self.body(x, src_key_padding_mask=mask == 0).mean(self.dim))


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=2, **sizes)
    return transformers.BertModel(config).eval().requires_grad_(False)


@pytest.mark.parametrize("make", [lambda: Encoder(True), lambda: Encoder(False), bert])
def test_text_encoders_with_masks(make):
    ids, lengths = torch.randint(20, (8, 6)), torch.tensor([2, 3, 4, 5] * 2)[:, None]
    pair = Pair(make(), lambda rows: (ids[rows], (torch.arange(6) < lengths[rows]).long()))
    assert pair.agree().hits == 2
    lengths -= 1  # the same ids under other masks
    assert pair.agree().hits == 4


def test_memory_stays_under_the_limit_and_a_useless_cache_ends(monkeypatch):
    monkeypatch.setenv("HOTLAP_FROZEN_CACHE_MB", "1")
    pair = Pair(nn.Linear(2, 2**14).requires_grad_(False), lambda _: (torch.randn(4, 2) + next(n),))
    n = (step // 2 for step in range(999))
    for _ in range(25):
        pair.agree([])
        assert sum(row.nbytes for row in pair.knob._store._rows.values()) <= 2**20
    assert len(pair.said) == 1 and "are full" in pair.said[0]
    assert pair.knob.read_back().startswith(NO_EFFECT)
    monkeypatch.setenv("HOTLAP_FROZEN_CACHE_MB", "lots")
    with pytest.raises(BadInput, match="whole number"):
        Pair(Net())


def test_an_error_in_the_model_leaves_torch_as_it_was():
    before = dict(vars(torch.Tensor))
    pair = Pair(Net()).agree()
    with pytest.raises(RuntimeError, match="channels"):
        pair.model(torch.zeros(4, 5, 8, 8))
    assert vars(torch.Tensor) == before and pair.agree().hits == 6


@pytest.mark.parametrize("length", [5, 9001])
def test_digests_cover_every_bit_and_ignore_the_neighbours(length):
    rows = torch.randn(1, length).repeat(41, 1)
    for row, place in enumerate(torch.linspace(0, length - 1, 40).long(), start=1):
        rows.view(torch.int32)[row, place] ^= 1 << row % 31
    found = digests.row_digests(rows)
    assert len(set(found)) == 41
    assert digests.row_digests(rows[[7, 0]]) == [found[7], found[0]]


def workload_of(model, data=None):
    data = data or TensorDataset(torch.randn(32, 3, 8, 8), torch.randint(3, (32,)))
    return Workload(model, DataLoader(data, 4), F.cross_entropy)


def frozen_convnet(dropout=0.0):
    freeze_backbone(model := tiny.convnet(dropout))
    return model


def test_the_check_passes_and_catches_a_wrong_rule(tmp_path, monkeypatch):
    def checked(model):
        plain = Runner(workload_of(copy.deepcopy(model)), {}, "train", tmp_path)
        reference = record(plain, tmp_path / "reference", False, True, lambda *_: None)
        runner = Runner(workload_of(model), {"frozen": "cached"}, "train", tmp_path)
        summary = checks.check_exact(runner, reference, lambda *_: None, {"frozen": "cached"})
        assert "3 of 6 calls skipped" in runner.settings.read_back()["frozen"]
        return summary, runner.settings.knobs[0].check()

    summary, own = checked(frozen_convnet())
    assert "also when repeated" in summary and "other neighbours" in own

    monkeypatch.setitem(rules._RULES, "roll", rules._pointwise)
    rules.traits_of.cache_clear()
    try:
        with pytest.raises(Rejected, match="another order"):
            wrong = Net(BETWEEN["neighbours"])
            wrong.training = True  # or the runner would put every layer in training mode
            checked(wrong)
    finally:
        rules.traits_of.cache_clear()


class Augmented(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + torch.randn_like(image), label


def test_what_the_recording_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(OperatorClock, "timed", lambda _, op, args, kw: (op(*args, **kw), 1.0))

    def situation(model, data=None):
        runner = Runner(workload_of(model, data), {}, "train", tmp_path)
        return Situation(mode="train", recording=tiny.recording_of(runner))

    frozen = situation(frozen_convnet())
    assert Frozen.opportunities(frozen)[0].gain > 1.1 and not prevented(frozen)
    trained = situation(tiny.convnet())
    assert not Frozen.opportunities(trained) and not prevented(trained)
    augmented = situation(frozen_convnet(), Augmented(*tiny.images().tensors))
    assert not Frozen.opportunities(augmented)
    assert "because of random augmentation" in prevented(augmented).message
    assert "batch norm in training mode" in prevented(situation(frozen_convnet().train())).message
    assert "dropout in training mode" in prevented(situation(frozen_convnet(0.5))).message


def test_a_large_and_cheap_result_is_not_kept():
    pair = Pair(nn.Conv2d(3, 300, 1).requires_grad_(False)).agree()
    assert pair.knob.read_back().startswith(NO_EFFECT)


def test_a_weight_that_the_model_edits_and_the_job_puts_back():
    def edit_once(self, x):
        if self.scale == 2:
            self.conv2.bias.add_(1)
        return x

    pair = Pair(Net(edit_once)).agree()
    before = copy.deepcopy(pair.twin.state_dict())
    pair.both(lambda model: setattr(model, "scale", 2))
    pair.agree(FIRST[0])
    pair.both(lambda model: (model.load_state_dict(before), setattr(model, "between", keep)))
    pair.agree(FIRST[0])


def keep(self, x):
    return x


def test_other_kernels_leave_the_frozen_part_whole_and_still_serve_the_rest():
    convolutions = [nn.Conv2d(3, 16, 3, stride=8), *(nn.Conv2d(16, 16, 3, 1, 1) for _ in range(3))]
    model = nn.Sequential(*convolutions).requires_grad_(False)
    model[-1].requires_grad_(True)
    pair = Pair(model, dead_taps="on")
    pair.agree(*FIRST)
    pair.agree(*LATER)
    assert pair.hits == len(LATER)
    effects = pair.settings.read_back()
    assert effects["frozen"].startswith(f"{len(IMAGES)} results kept")
    assert effects["dead_taps"].startswith("1 convolution ")
