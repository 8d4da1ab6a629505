"""Images a second from the input pipelines alone, with crop, flip and normalise, at batch 128.

python benchmarks/pipeline.py CIFAR10_PY_FOLDER [FOLDER_OF_JPEG_FILES]
"""

import random
import statistics
import sys
import time
from itertools import chain, repeat

from race.cases import Case

import hotlap

ROUNDS, BLOCK_SECONDS = 40, 0.15


def loaders_for(path):
    for pipeline in ("per-image", "batched"):
        workload = hotlap.load_workload("resnet20", data=path, device="cpu")
        yield pipeline, hotlap.apply({"pipeline": pipeline}, workload).data


def images_a_second(batches):
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < BLOCK_SECONDS:
        count += len(next(batches)[0])
    return count / (time.perf_counter() - start)


def report(title, loaders):
    streams = {name: chain.from_iterable(repeat(loader)) for name, loader in loaders.items()}
    speeds = {name: [] for name in streams}
    for _ in range(ROUNDS):
        for name in random.sample(list(streams), len(streams)):
            speeds[name].append(images_a_second(streams[name]))
    print(title)
    for name, ours in speeds.items():
        gain = statistics.median(a / b for a, b in zip(speeds["batched"], ours, strict=True))
        print(f"  {name:12} {statistics.median(ours):9,.0f} a second; batched is {gain:.1f}×")


if __name__ == "__main__":
    by_hand = Case("resnet20", 128, sys.argv[1], folder="").usual_loader()
    report("In memory", {"torchvision": by_hand, **dict(loaders_for(sys.argv[1]))})
    for folder in sys.argv[2:]:
        report("From files", dict(loaders_for(folder)))
