"""Time and saved memory of HardSwish and each form of FastSwish.

python benchmarks/fastswish.py [--device cuda] [--dtype bfloat16] [--rounds 15]
"""

import argparse
import random
import statistics
import time
from functools import partial

import torch
from torch.nn import functional as F

from hotlap.nn import fastswish

FUNCTIONS = {
    "hardswish": F.hardswish,
    "fastswish": fastswish,
    "fastswish-custom": partial(fastswish, form="custom"),
    "fastswish-autograd": partial(fastswish, form="autograd"),
}


def forward(function, x, upstream):
    with torch.no_grad():
        function(x)


def with_backward(function, x, upstream):
    torch.autograd.grad(function(x), x, upstream)


def seconds(step, function, x, upstream, calls):
    synchronize = torch.get_device_module(x.device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step(function, x, upstream)
    synchronize()
    return (time.perf_counter() - start) / calls


def saved_bytes(function, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(x)
    return sum(storage.nbytes() for storage in storages.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--shape", type=int, nargs="+", default=[64, 3, 224, 224])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()

    torch.manual_seed(0)
    x = 3 * torch.randn(options.shape, device=options.device, dtype=getattr(torch, options.dtype))
    x, upstream = x.requires_grad_(), torch.randn_like(x)
    calls = max(1, min(200, 2**22 // x.numel())) if x.is_cpu else 50
    steps = (forward, with_backward)
    times = {(name, step): [] for name in FUNCTIONS for step in steps}
    for name, step in times:  # builds the kernels
        step(FUNCTIONS[name], x, upstream)
    for _ in range(options.rounds):
        for name, step in random.sample(list(times), len(times)):
            times[name, step].append(seconds(step, FUNCTIONS[name], x, upstream, calls))

    where = torch.cuda.get_device_name(x.device) if x.is_cuda else options.device
    print(f"{x.numel():,} {options.dtype} elements on {where}, torch {torch.__version__}")
    print(f"{torch.get_num_threads()} threads, medians of {options.rounds} alternating rounds\n")
    print("| | forward ms | × hardswish | with backward ms | × hardswish | saved MB | in inputs |")
    print("|---" * 7 + "|")
    for name, function in FUNCTIONS.items():
        cells = [name]
        for step in steps:
            own, reference = times[name, step], times["hardswish", step]
            ratio = statistics.median(a / b for a, b in zip(own, reference, strict=True))
            cells += [f"{statistics.median(own) * 1e3:.3f}", f"{ratio:.2f}"]
        saved = saved_bytes(function, x)
        print("|", " | ".join([*cells, f"{saved / 1e6:.1f}", f"{saved / x.nbytes:.2f}"]), "|")


if __name__ == "__main__":
    main()
