"""hotlap's side: the workload that `tune` gets, and what it hands back, in the rivals' loops.

python winners.py train RECIPE, or infer RUN. BENCH_CASE says what to run.
"""

import sys

from cases import Case
from rivals import serve_inference, serve_training

import hotlap


def inference():
    case = Case.given()
    held_out = case.held_out_batches(256 if case.side == 32 else 16)
    return hotlap.Workload(case.model(), case.training_batches(), val_data=held_out)


if __name__ == "__main__":
    case, (mode, source) = Case.given(), sys.argv[1:]
    if mode == "infer":
        serve_inference(hotlap.load(source), case)
    else:
        sizes = {"batch_size": case.batch_size, "image_size": case.side}
        fast = hotlap.apply(source, hotlap.load_workload(case.name, data=case.data, **sizes))
        serve_training(fast.model, fast.optimizer, fast.data)
