"""Tiny models and data, some with effects planted far above the noise."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import hotlap
from hotlap.knobs.registry import all_knobs


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


def convnet(dropout=0.0):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


def vectors(samples=64):
    inputs = torch.randn(samples, 8)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def images(samples=32):
    return TensorDataset(torch.randn(samples, 3, 8, 8), torch.randint(3, (samples,)))


def batches(dataset, size=8):
    return [tuple(batch) for batch in DataLoader(dataset, size)]


def trained_mlp():
    """Exactly right on `vectors`."""
    model = nn.Linear(8, 3, bias=False)
    model.weight.data = torch.eye(3, 8)
    return model


class Before(nn.Module):
    """An MLP that first calls `action(self, inputs)`, which may return other inputs."""

    def __init__(self, action, inner=None):
        super().__init__()
        self.action, self.inner, self.calls = action, inner or mlp(), 0

    def forward(self, x):
        self.calls += 1
        changed = self.action(self, x)
        return self.inner(x if changed is None else changed)


def marked():
    """Whether `threads=3` is set, which tests use to tell a variant from the baseline."""
    return torch.get_num_threads() == 3


class SlowSamples(Dataset):
    def __init__(self, seconds, samples=4096):
        self.seconds, self.data = seconds, vectors(samples)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.data[index]


def compare(workload, variants=(), **options):
    torch.set_num_threads(1)
    return hotlap.compare(workload, variants, **{"pairs": 1, "progress": False, **options})


def tune(workload, only, **options):
    torch.set_num_threads(1)
    skip = [name for name in all_knobs() if name not in only]
    return hotlap.tune(workload, skip=skip, progress=False, **options)


def profile(model, data, mode="train", steps=3, **options):
    """The result as a dict, with `layer` mapping each path to its row."""
    torch.set_num_threads(1)
    arguments = {key: options.pop(key) for key in ("loss", "optimizer", "step") if key in options}
    workload = hotlap.Workload(model, data, **arguments)
    result = hotlap.profile(workload, mode=mode, steps=steps, progress=False, **options).to_dict()
    result["layer"] = {layer["path"]: layer for layer in result["layers"]}
    result["finding"] = {finding["code"]: finding for finding in result["findings"]}
    return result


class Function(nn.Module):
    """`function(self, x)` as a module, with `parts` as its children and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def spin(seconds):
    """A delay that, unlike a sleep, doesn't overshoot on a busy machine."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        spin(ctx.seconds)
        return gradient, None


def in_onnx_runtime(path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path))
    return session.run(None, {session.get_inputs()[0].name: inputs.numpy()})[0]


def in_openvino(path, inputs):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(inputs.numpy())[0]


def recording_of(runner):
    """Imported here, since scripts under test import this module too."""
    from hotlap.knobs.recording import Recording
    from hotlap.profiling.call_tree import CallTree
    from hotlap.profiling.counting import count_step
    from hotlap.profiling.sites import find_sites

    runner.ready_to_count()
    counts = count_step(runner, find_sites(runner), CallTree(runner.mode))
    return Recording(operators=counts.operators)
