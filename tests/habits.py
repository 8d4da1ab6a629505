"""Small scripts made from a seed, each with a mix of the habits that speed-ups tend to break.

Rounding must not grow in them: activations are smooth, Adam has a large epsilon, and nothing that
they print or train on depends on which random numbers a data set draws.
"""

import random
import textwrap
from collections import defaultdict
from typing import NamedTuple

_START = """\
import copy, time
import numpy as np, torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, RandomSampler

torch.manual_seed({seed})
def show(name, *tensors):
    print(name, *(float(torch.as_tensor(each).detach().double().abs().sum()) for each in tensors))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential({body}), nn.Linear(8, 3)
    def forward(self, x):
        {forward}
        return self.head(self.body(x))

X, Y = torch.randn(18, {shape}), torch.randint(3, (18,))
class Data(Dataset):
    def __len__(self):
        return len(X)
    def __getitem__(self, index):
        x, tag = X[index], index
        {sample}
        return x, Y[index], tag
data, tags, model = Data(), [], Net()
{data}
order = RandomSampler(data, generator=torch.Generator().manual_seed(1))
loader = DataLoader(data, 8, sampler=order)
{layout}
weights = list(model.parameters())
"""

_TRAIN = """\
parts = [weights]
{parts}
optimizers = [torch.optim.{optimizer} for part in parts]
every, batches, updates, keeps_gradients = 1, 0, 0, False
{setup}
for epoch in range(3):
    {epoch_start}
    for x, y, tag in loader:
        tags += tag.tolist()
        {batch}
        loss = nn.functional.cross_entropy(model(x), y)
        {loss}
        loss.backward()
        batches += 1
        if batches % every:
            continue
        {gradients}
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad(set_to_none=not keeps_gradients)
        updates += 1
        {updated}
    show("loss", loss, x)
    {epoch_end}
"""

_INFER = """\
model.eval()
{setup}
for epoch in range(3):
    {epoch_start}
    with torch.no_grad():
        for x, y, tag in loader:
            tags += tag.tolist()
            show("output", *model(x).T, x)
    {epoch_end}
"""

_END = """\
print("distinct", len(set(tags)), "of", len(tags))
{end}
torch.save(model.state_dict(), "final.pt")
"""

_POOLED = "nn.AdaptiveAvgPool2d(1), nn.Flatten()"
# The shape of a sample, and the layers that make 8 features of it.
_MODELS = {
    "convnet": (
        "3, 6, 6",
        "nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), "
        f"nn.Conv2d(4, 8, 3, stride=2), {_POOLED}",
    ),
    "tiny maps": (
        "1, 4, 4",
        "nn.Conv2d(1, 4, 3, 2, 1), nn.SiLU(), nn.Conv2d(4, 4, 3, padding=1), nn.AvgPool2d(2), "
        "nn.Conv2d(4, 8, 3, padding=1), nn.Flatten()",
    ),
    "depthwise": (
        "4, 6, 6",
        "nn.Conv2d(4, 4, 5, padding=2, groups=4), nn.GroupNorm(2, 4), nn.GELU(), "
        f"nn.Conv2d(4, 8, 2), {_POOLED}",
    ),
    "decoder": (
        "12",
        "nn.Unflatten(1, (3, 2, 2)), nn.ConvTranspose2d(3, 4, 3), nn.Tanh(), "
        f"nn.Conv2d(4, 8, 3), {_POOLED}",
    ),
    "one layer used twice": ("8", "*[nn.Linear(8, 8), nn.Tanh()] * 2, nn.LayerNorm(8)"),
    "mlp": ("5", "nn.Linear(5, 8), nn.BatchNorm1d(8, eps=0.1), nn.Tanh(), nn.Linear(8, 8)"),
}
_OPTIMIZERS = [
    "SGD(part, 0.05, momentum=0.9, weight_decay=0.01)",
    "SGD(part, 0.05, momentum=0.8, nesterov=True)",
    "Adam(part, 0.01, eps=0.01)",
    "AdamW(part, 0.01, eps=0.01, amsgrad=True)",
    "RMSprop(part, 0.003, eps=0.01)",
]

# Each habit gives lines for some of the gaps above. A script has at most one of each group.
_DATA_SETS = {
    "private generator": {
        "data": "data.generator = np.random.default_rng(0)",
        "sample": "tag = int(self.generator.integers(2**62))",
    },
    "global generator": {"sample": "tag = int(torch.randint(2**62, ()))"},
    "open file": {
        "data": "X.numpy().tofile('samples')\ndata.file = open('samples', 'rb', buffering=0)",
        "sample": """
            self.file.seek(index * x.nbytes)
            time.sleep(0.0001)
            read = self.file.read(x.nbytes).ljust(x.nbytes, bytes(1))
            x = torch.frombuffer(bytearray(read), dtype=x.dtype).view_as(x)""",
    },
    "counter": {
        "data": "data.reads = 0",
        "sample": "self.reads += 1",
        "end": "print('reads', data.reads)",
    },
    "cache": {
        "data": "data.cache = {}",
        "sample": "x = self.cache.setdefault(index, x / 2)",
        "end": "print('cached', len(data.cache))",
    },
    "set_epoch": {
        "data": "Data.set_epoch = lambda self, epoch: setattr(self, 'epoch', epoch)",
        "epoch_start": "data.set_epoch(epoch)",
        "sample": "x = x / (1 + self.epoch)",
    },
}
_CALLS = {
    "input changed in place": {"forward": "x.mul_(0.5)"},
    # Not around batch norm, whose statistics PyTorch would update twice, but once if compiled.
    "checkpointing": {
        "forward": """
            features = checkpoint(self.body[2:], self.body[:2](x), use_reentrant=False)
            return self.head(features)""",
    },
    "input gradient": {
        "batch": "x.requires_grad_()",
        "loss": "show('input', torch.autograd.grad(model(x).sum(), x)[0].view(len(x), -1))",
    },
}
_LAYOUTS = {
    "flat weights": {
        "layout": """
            flat = parameters_to_vector(model.parameters()).detach()
            vector_to_parameters(flat, model.parameters())""",
        "epoch_end": "flat.mul_(0.9)\nshow('flat', flat)",
    },
    "weight with gaps": {
        "layout": "wide = torch.randn(3, 16) / 4\nmodel.head.weight.data = wide[:, ::2]",
        "end": "show('wide', wide)",
    },
    "tied through data": {
        "layout": "twin = Net()\n"
        "for ours, its in zip(model.parameters(), twin.parameters()): its.data = ours.data",
        "end": "show('twin', twin.eval()(X.clone()))",
    },
}
_AVERAGES = {
    f"average from {name}": {
        "setup": f"live = {views}\nslow = copy.deepcopy(live)",
        "updated": "slow = [0.7 * old + 0.3 * new for old, new in zip(slow, live)]",
        "end": "show('average', *slow)",
    }
    for name, views in {
        "state_dict": "list(model.state_dict().values())",
        "data": "[each.data.view(-1) for each in weights]",
        "numpy": "[each.detach().numpy() for each in weights]",
    }.items()
}
_LATE_VIEWS = {
    "views taken late": {
        "updated": """
            if updates == 1:
                late = [each.data.flatten() for each in weights]
            for each in late:
                each[::3] *= 0.9""",
    },
    "weights as a vector": {
        "epoch_end": "vector_to_parameters(parameters_to_vector(weights) * 0.9, weights)"
    },
    "views of the optimizer's state": {
        "updated": """
            if updates == 1:
                states = optimizers[0].state_dict()["state"].values()
                moments = [t.reshape(-1) for state in states for t in state.values() if t.ndim]
            for each in moments:
                each *= 0.5""",
    },
}
_GRADIENTS = {
    "flat gradients": {
        "setup": """
            keeps_gradients, sizes = True, [each.numel() for each in weights]
            bucket = torch.zeros(sum(sizes))
            for each, piece in zip(weights, bucket.split(sizes)):
                each.grad = piece.view_as(each)""",
        "gradients": "show('bucket', bucket)\nbucket.clamp_(-0.02, 0.02)",
    },
    "transposed gradient": {
        "setup": "keeps_gradients, held = True, torch.zeros(8, 3)\nmodel.head.weight.grad = held.T",
        "gradients": "show('held', held)",
    },
    "gradients before the first call": {
        "setup": "sum(each.square().sum() for each in weights).backward()"
    },
    "autograd.grad": {
        "loss": """
            learning = [each for each in weights if each.requires_grad]
            found = torch.autograd.grad(nn.functional.cross_entropy(model(x.clone()), y), learning)
            show("found", *(each.view(-1)[::2] for each in found[:-2]), *found[-2:])""",
    },
    "gradient hooks": {
        "setup": """
            for each in weights[:-2]:
                each.register_hook(lambda g: g.view(-1).tanh().view_as(g))""",
    },
}
_CLIPPING = {
    "clipping by norm": {"gradients": "show('norm', nn.utils.clip_grad_norm_(weights, 0.3))"},
    "clipping through views": {
        "gradients": """
            for each in weights:
                if each.grad is not None:
                    each.grad.flatten().clamp_(-0.02, 0.02)""",
    },
}
_FREEZING = {
    f"{name} body": {"epoch_start": f"model.body.requires_grad_({learns})"}
    for name, learns in {"thawing": "epoch > 0", "pausing": "epoch != 1"}.items()
}
_SINGLES = {
    "accumulation": {"setup": "every = 2"},
    "several optimizers": {"parts": "parts = [weights[:-2], weights[-2:]]"},
    "scheduler": {
        "setup": "schedulers = [torch.optim.lr_scheduler.StepLR(o, 2, 0.7) for o in optimizers]",
        "updated": "for scheduler in schedulers: scheduler.step()",
    },
    "validation": {
        "epoch_end": """
            with torch.inference_mode():
                show("validation", model.eval()(X.clone()))
            model.train()""",
    },
    "resuming": {
        "epoch_end": """
            if epoch == 0:
                torch.save([each.state_dict() for each in (model, *optimizers)], "checkpoint.pt")
            if epoch == 1:
                for each, saved in zip((model, *optimizers), torch.load("checkpoint.pt")):
                    each.load_state_dict(saved)""",
    },
}
_EDITS = {
    "another checkpoint": {
        "setup": "checkpoints = [Net().state_dict() for _ in range(3)]",
        "epoch_end": "model.load_state_dict(checkpoints[epoch])",
    },
    "pruning through data": {"epoch_end": "max(weights, key=torch.numel).data[epoch] = 0"},
    "editing through numpy": {
        "setup": "array = weights[0].detach().numpy()",
        "epoch_end": "array *= 0.5",
    },
    "another head": {
        "setup": "heads = [nn.Linear(8, 3).eval() for _ in range(3)]",
        "epoch_end": "model.head = heads[epoch]",
    },
}
_GROUPS = {
    "train": [
        *(_DATA_SETS, _CALLS, _LAYOUTS, _AVERAGES, _LATE_VIEWS, _GRADIENTS, _CLIPPING, _FREEZING),
        *({name: habit} for name, habit in _SINGLES.items()),
    ],
    "infer": [_DATA_SETS, _LAYOUTS],
}


class Script(NamedTuple):
    mode: str
    habits: list[str]
    text: str


def script_for(seed):
    """Every fifth only runs inference, and changes its weights between epochs."""
    draw, mode = random.Random(seed), "infer" if seed % 5 == 4 else "train"
    groups = [group for group in _GROUPS[mode] if draw.random() < 0.5]
    groups += [_EDITS] if mode == "infer" else []
    habits = dict(draw.choice(list(group.items())) for group in groups)
    model, (shape, body) = draw.choice(list(_MODELS.items()))
    lines = defaultdict(list)
    for habit in habits.values():
        for gap, code in habit.items():
            lines[gap] += textwrap.dedent(code).strip().splitlines()
    words = {"seed": seed, "shape": shape, "body": body, "optimizer": draw.choice(_OPTIMIZERS)}
    text = []
    for line in (_START + {"train": _TRAIN, "infer": _INFER}[mode] + _END).splitlines():
        if (gap := line.strip()).startswith("{"):
            text += [line.replace(gap, code) for code in lines[gap.strip("{}")]]
        else:
            text.append(line.format(**words))
    return Script(mode, [model, *habits], "\n".join(text) + "\n")
