"""The model of classify.py as a workload, and as a loop that `answers.py` times in turns."""

import itertools
import sys
from pathlib import Path

import classify
import torch

sys.path.append(str(Path(__file__).resolve().parent.parent / "race"))


def workload():
    import hotlap

    return hotlap.Workload(classify.pretrained(), classify.batches())


if __name__ == "__main__":
    from turns import serve, wait_for_turn

    wait_for_turn()
    if sys.argv[1:]:
        import hotlap

        model = hotlap.load(sys.argv[1])
    else:
        model = classify.pretrained()
    images = itertools.cycle(classify.batches())
    with torch.no_grad():
        serve(lambda: model(next(images)))
