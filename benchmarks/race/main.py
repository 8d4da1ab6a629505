"""The steps of image models: hotlap against hand tuning and its peers.

make bench-steps DATA=CIFAR10_PY_FOLDER, or python benchmarks/race/main.py FOLDER [PART...]

Each finished case is kept in --work, so the same command goes on after an interruption.
"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))  # for what the benchmarks share

import measuring
import tables
from cases import Case
from recording import kept

BENCHMARKS = Path(__file__).resolve().parent.parent
TRAINING_BATCHES = {"resnet20": 128, "resnet18": 64, "resnet50": 64, "convnext": 8}
PEERS = ["pytorch-autotune==2.0.0", "flops-profiler==0.1.2"]
PARTS = ["training", "inference", "overhead", "identical", "planted"]


def peers_python(work):
    """An environment of their own, which borrows this one's torch so that all run the same."""
    home = work / "peers"
    python = home / "bin" / "python"
    borrowing = Path(sysconfig.get_path("purelib", "venv", {"base": home}), "borrowed.pth")
    if not borrowing.exists():
        venv.create(home, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", *PEERS], check=True)
        borrowing.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    return python


def measured(case, measure):
    def afresh():
        print(f"Measuring {Path(case.folder).name}", flush=True)
        shutil.rmtree(case.folder, ignore_errors=True)
        Path(case.folder).mkdir(parents=True)
        return measure(case)

    return kept(Path(case.folder, "measured.json"), afresh)


def printed(file, *command):
    if not file.exists():
        print(f"Measuring {file.stem}", flush=True)
        file.write_text(
            subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        )
    return file.read_text()


def show(title, text):
    print(f"\n### {title}\n\n{text}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the cifar-10-batches-py folder")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument(
        "--models", nargs="+", choices=TRAINING_BATCHES, default=[*TRAINING_BATCHES]
    )
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 64], help="in inference")
    parser.add_argument("--budget", type=int, default=300, help="seconds for each search")
    parser.add_argument("--work", type=Path, default=Path("runs/bench-steps"))
    args = parser.parse_args()
    if not (args.data / "test_batch").is_file() or set(args.parts) - set(PARTS):
        parser.error(f"give CIFAR-10's Python folder, and then any of {', '.join(PARTS)}")
    parts, work = args.parts or PARTS, args.work.absolute()
    peers, peak = peers_python(work), measuring.peak_flops()
    print(f"The machine's peak is {peak / 1e9:.0f} GFLOP/s.")

    def case_of(job, name, batch_size):
        return Case(
            name, batch_size, str(args.data.absolute()), f"{work}/{job}-{name}-{batch_size}"
        )

    trained, inferred = [], []
    if "training" in parts:
        for name in args.models:
            case = case_of("train", name, TRAINING_BATCHES[name])
            trained.append(measured(case, lambda c: measuring.training(c, args.budget, peers)))
        show("Training", tables.training(trained, peak))
    if "inference" in parts:
        for name in args.models:
            source = case_of("weights", name, TRAINING_BATCHES[name])
            weights = measured(source, measuring.train_briefly)
            for batch_size in args.batch_sizes:
                case = replace(case_of("infer", name, batch_size), weights=weights)
                inferred.append(measured(case, lambda c: measuring.inference(c, args.budget)))
        show("Inference in fp32", tables.inference(inferred, peak, "exact", ""))
        show("Inference with int8 allowed", tables.inference(inferred, peak, "any", " int8"))
        show("Reported against measured", tables.agreement(trained, inferred))
    if "overhead" in parts:
        script = BENCHMARKS / "profiler_overhead.py"
        show("The cost of profiling", printed(work / "overhead.md", peers, script))
    for part in ("identical", "planted"):
        if part in parts:
            command = sys.executable, BENCHMARKS / "calibration.py", part
            show(f"Verdicts: {part}", printed(work / f"{part}.md", *command))


if __name__ == "__main__":
    main()
