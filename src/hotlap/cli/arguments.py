"""Each command, with its summary and its arguments."""

import argparse
from collections.abc import Callable

from hotlap.basics import defaults
from hotlap.cli.options import (
    accuracy,
    fraction,
    nproc_option,
    schedule_option,
    script_options,
    seconds,
    target_options,
    tolerance_option,
)

_STEPS_HELP = "the whole job's steps, within which a recipe must pay back (by default, estimated)"


def _profile(parser: argparse.ArgumentParser) -> None:
    target_options(parser)
    script_options(parser)
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="steps to average over (what fits in a few seconds)")
    add("--profile", metavar="cprofile", help="also write a .prof file, for snakeviz")
    nproc_option(parser)


def _train(parser: argparse.ArgumentParser) -> None:
    target_options(parser)
    add = parser.add_argument
    add("--epochs", "--n-epochs", type=int, metavar="N", help="(1, or as in the run to resume)")
    schedule_option(parser)
    add(
        "--target-accuracy",
        type=accuracy,
        metavar="FRACTION",
        help="report the time to reach this accuracy, such as 75%%",
    )
    add("--dry-run", action="store_true", help="do two steps, and save no checkpoint")
    add(
        "--qat", action="store_true", default=None, help="fine-tune for int8, and save an ONNX file"
    )
    add("--profile", metavar="cprofile|torch", help="profile a few steps before training")
    add(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="DIR",
        help="go on with this run, or with --out if it has a checkpoint",
    )
    nproc_option(parser)


def _run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="SCRIPT", help="train.py or -m module; its own arguments go after --")
    add("--recipe", metavar="FILE", help="a recipe file, or the folder of a tune")
    add("--set", action="append", default=[], metavar="KNOB=VALUE", help="a setting on top of it")
    add("--mode", metavar="train|infer", help="infer freezes compiled weights (the recipe's mode)")
    add("--tune", action="store_true", help="tune first, unless that was done for this job before")
    add("--budget", type=seconds, metavar="SECONDS", help="for --tune, as in hotlap tune")
    add("--exact", action="store_true", help="for --tune: leave out approximate knobs")
    add("--steps", type=int, metavar="N", help=f"for --tune: {_STEPS_HELP}")
    nproc_option(parser)


def _export(parser: argparse.ArgumentParser) -> None:
    target_options(parser)
    add = parser.add_argument
    add(
        "--format",
        action="append",
        default=[],
        metavar="NAME,...",
        help="onnx, pt2, torchscript, openvino or tensorrt (that of --set engine=, or onnx)",
    )
    add("--unfused", action="store_true", help="keep batch norm and dropout as ONNX nodes")
    tolerance_option(parser)
    parser.set_defaults(mode="infer")


def _view(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a run folder, report.html, trace.json, .prof or model file"
    )
    parser.add_argument("--port", type=int, metavar="N", help="the port to use on 127.0.0.1")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def _compare(parser: argparse.ArgumentParser) -> None:
    target_options(parser)
    script_options(parser)
    add = parser.add_argument
    add("variants", nargs="*", metavar="VARIANT", help="knob=value[,knob=value], or a recipe file")
    add(
        "--sweep",
        action="append",
        default=[],
        metavar="KNOB=A,B,C",
        help="a variant for each value",
    )
    add("--against", metavar="TARGET", help="a newer version of the code, timed against TARGET")
    add(
        "--fail-above",
        type=fraction,
        metavar="FRACTION",
        help="exit 1 if a slowdown larger than this, such as 5%%, is shown",
    )
    add("--epochs", "--n-epochs", type=int, metavar="N", help="also train each, and score it")
    schedule_option(parser)
    add(
        "--pairs",
        type=int,
        default=defaults.PAIRS,
        metavar="N",
        help="times to measure in fresh processes (%(default)s)",
    )
    add(
        "--budget",
        type=seconds,
        default=defaults.COMPARE_BUDGET,
        metavar="SECONDS",
        help="start no further pair after this long (%(default)g)",
    )
    tolerance_option(parser)


def _tune(parser: argparse.ArgumentParser) -> None:
    target_options(parser)
    script_options(parser)
    add = parser.add_argument
    add(
        "--budget",
        type=seconds,
        default=defaults.TUNE_BUDGET,
        metavar="SECONDS",
        help="how long the whole command may take (%(default)g)",
    )
    add("--exact", action="store_true", help="leave out approximate knobs, such as amp")
    add("--skip", action="append", default=[], metavar="KNOB,...", help="knobs not to try")
    add(
        "--allow",
        action="append",
        default=[],
        metavar="KNOB,...",
        help="knobs that change the job itself and may be tried, such as batch_size",
    )
    add("--steps", type=int, metavar="N", help=_STEPS_HELP)
    tolerance_option(parser)


def _study(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("study", metavar="NAME|FILE", help="transfer, layers, hardware, activations or a TOML file")
    add("--full", action="store_true", help="full size, instead of the file's [quick] sizes")
    add("--data", metavar="NAME|PATH", help="instead of the file's data")
    add("--weights", metavar="FILE", help="instead of the file's weights")
    add("--device", help="cpu, cuda, cuda:N, mps or xpu")
    add("--out", metavar="DIR", help="the study's folder; an interrupted study there goes on")
    add("--json", action="store_true", help="print the result alone, as JSON")


def _report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or its result.json")
    parser.add_argument("--out", metavar="DIR", help="where to draw it, if not in the run folder")
    parser.add_argument("--markdown", action="store_true", help="print the summary as Markdown")


def _diff(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="A", help="the earlier run's folder")
    add("after", metavar="B", help="the later run's folder")
    add("--out", metavar="DIR", help="also write the report there")
    add("--markdown", action="store_true", help="print Markdown")
    add("--json", action="store_true", help="print the differences as JSON")


def _knobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="the device to answer for (the GPU if there is one)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "profile": ("Show where time and memory go, by phase, layer and operator", _profile),
    "tune": ("Find the fastest recipe that passes its checks", _tune),
    "compare": ("Time variants against the baseline, and check their results", _compare),
    "train": ("Train to the end under a recipe, with checkpoints", _train),
    "run": ("Run your own script, unmodified, with a recipe applied", _run),
    "export": ("Save the model as ONNX, .pt2, TorchScript or an engine's file, checked", _export),
    "study": ("Run a saved set of experiments, and write one report", _study),
    "report": ("Draw a run's report, charts and tables again", _report),
    "diff": ("Explain what changed between two saved runs", _diff),
    "view": ("Open a report, a trace, a .prof or an .onnx file in its viewer", _view),
    "knobs": ("List the speed-ups, and whether each is available here", _knobs),
}
