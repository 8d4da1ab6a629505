"""Whether `hotlap diff` names a layer of ResNet-20 whose work was doubled, and no other.

python benchmarks/diff_doubled.py [TRIES]

Each try picks a convolution, and profiles the model unchanged, with that layer's arithmetic done
twice, and with twice the Python work in it, which changes no count.
"""

import random
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from torch import nn

import hotlap
from hotlap.results.differences import differences
from hotlap.results.folder import read_record

LOOP = 200_000


def planted(layer, convolutions, loops, x):
    for _ in range(loops * LOOP):
        pass
    for _ in range(convolutions):
        output = nn.Conv2d.forward(layer, x)
    return output


def profile(path, convolutions=1, loops=1):
    workload = hotlap.load_workload("resnet20", mode="infer", batch_size=16, device="cpu")
    layer = workload.model.get_submodule(path)
    layer.forward = partial(planted, layer, convolutions, loops)
    with tempfile.TemporaryDirectory() as folder:
        options = {"steps": 40, "recipe": "threads=1", "progress": False}
        hotlap.profile(workload, mode="infer", out=folder, **options)
        return read_record(Path(folder))


def main():
    tries, right = int(sys.argv[1]) if sys.argv[1:] else 5, Counter()
    model = hotlap.load_workload("resnet20", mode="infer", device="cpu").model
    paths = [path for path, layer in model.named_modules() if isinstance(layer, nn.Conv2d)]
    for path in random.Random(0).sample(paths, tries):
        before = profile(path)
        cases = {"unchanged": {}, "FLOPs": {"convolutions": 2}, "Python": {"loops": 2}}
        for case, change in cases.items():
            found = differences(before, profile(path, **change), ("A", "B"))
            named = [row.path for row in found.layers if row.change]
            right[case] += named == ([path] if change else [])
            drift = found.after.seconds / found.before.seconds
            print(f"{path}, {case}: named {named}; the step took {drift:.2f}×", flush=True)
    for case, count in right.items():
        print(f"{case}: exactly right in {count} of {tries}")


if __name__ == "__main__":
    main()
