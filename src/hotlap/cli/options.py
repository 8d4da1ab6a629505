"""The options that several commands share, and the readers of their values."""

import argparse
import re

from hotlap import recipe
from hotlap.basics import defaults
from hotlap.knobs.names import require_known

_TARGET_HELP = (
    "a script (train.py or -m module, with its own arguments after --), "
    "resnet20, resnet20-pad, resnet20-plain, resnet18, resnet50, convnext, torchvision:NAME, "
    "timm:NAME, hf:NAME (a Hugging Face text model or its folder), an .onnx or .pt2 file, "
    "or file.py:function or package.module:function returning a hotlap.Workload or a module"
)
# Flags that stand for a knob: the knob, and the value when none is given.
KNOB_FLAGS = {
    "--threads": ("threads", None),
    "--num-workers": ("workers", None),
    "--pin-memory": ("pin_memory", "on"),
    "--cudnn-autotuner": ("cudnn_autotune", "on"),
    "--use-torchscript": ("torchscript", "script"),
    "--amp": ("amp", "auto"),
    "--compile": ("compile", "on"),
}


def check_knob_names(arguments: argparse.Namespace) -> None:
    """Before torch is imported, which takes seconds."""
    given = vars(arguments)
    recipes = [recipe.parse(each) for each in (*given["set"], *given.get("variants", ()))]
    recipes += [recipe.parse_sweep(sweep)[0] for sweep in given.get("sweep", ())]
    require_known(name for each in recipes if not each.file for name in each)
    require_known(recipe.knob_names([*given.get("skip", ()), *given.get("allow", ())]))


def tolerance_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=fraction,
        default=defaults.TOLERANCE,
        metavar="FRACTION",
        help="how far an approximate knob may move the held-out metric, relative to it (1%%)",
    )


def schedule_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--schedule", metavar="NAME", help="constant (default), cosine, onecycle or step"
    )


def nproc_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc", type=int, default=1, metavar="N", help="data-parallel processes on this machine"
    )


def script_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a script, where hotlap guessed wrongly").add_argument
    add("--batch-dim", type=int, metavar="N", help="the batch's place in the model's input, from 0")
    add(
        "--no-grad-calls",
        metavar="step|validation",
        help="what a call without gradients is, if the model is in training mode",
    )


def target_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help=_TARGET_HELP)
    about = "A script builds its own model and data: give it its own options after --."
    add = parser.add_argument_group("the workload", about).add_argument
    add("--mode", default="train", metavar="train|infer", help="what to time (%(default)s)")
    add(
        "--data",
        metavar="NAME|PATH",
        help="cifar10, cifar100 or tiny-imagenet to download; or a folder, archive or .npz file "
        "(by default, generated images). For hf:NAME, a text or JSONL file",
    )
    add("--subset", type=int, metavar="N", help="use at most N training and N held-out samples")
    add("--pretrained", action="store_true", help="download ImageNet weights, and fit a new head")
    add("--freeze-backbone", action="store_true", help="train only the head")
    add(
        "--optimizer", type=str.lower, metavar="NAME", help="adam (default), adamw (for hf:) or sgd"
    )
    add(
        "--lr",
        type=float,
        metavar="RATE",
        help="the learning rate (0.001; 0.1 for sgd; 5e-5 for hf:)",
    )
    add("--weight-decay", type=float, metavar="RATE", help="(0; 0.01 for adamw)")
    add("--weights", metavar="FILE", help="safetensors, a torch checkpoint or a Chainer file")
    add("--batch-size", type=int, metavar="N", help="128 for built-in targets; 32 or 8 for hf:")
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help="for hf:NAME with --mode infer: generate up to N tokens for each text",
    )
    add("--image-size", type=int, metavar="PIXELS", help="resize the images")
    add("--num-classes", type=int, metavar="N", help="the head's size, if not the data's")
    add(
        "--normalize",
        metavar="NAME",
        help="cifar10 (default), imagenet, none, or 3 means and 3 deviations",
    )
    add(
        "--input-shape",
        type=shape,
        metavar="N,C,H,W",
        help="for a bare module, batch first; for hf:NAME, N,LENGTH pads every text to LENGTH",
    )
    add("--device", help="cpu, cuda, cuda:N, mps or xpu")
    add("--seed", type=int, default=0, metavar="N", help="for weights and data order (0)")
    add("--recipe", metavar="FILE", help="settings for the baseline")
    add(
        "--set",
        action="append",
        default=[],
        metavar="KNOB=VALUE",
        help="a setting for the baseline",
    )
    for flag, (knob, bare) in KNOB_FLAGS.items():
        if bare:
            add(
                flag,
                dest=f"knob_{knob}",
                nargs="?",
                const=bare,
                metavar="VALUE",
                help=f"--set {knob}",
            )
        else:
            add(flag, dest=f"knob_{knob}", metavar="N", help=f"--set {knob}=N")
    add = parser.add_argument_group("the run").add_argument
    add("--out", metavar="DIR", help="the run folder (by default a new one under runs/)")
    add("--json", action="store_true", help="print the result alone, as JSON")
    add("--timeout", type=seconds, metavar="SECONDS", help="when a silent worker counts as hung")
    add("--max-memory", type=size, metavar="SIZE", help="what all workers may hold, such as 8G")


# argparse quotes the names of these converters in its errors.
def seconds(text: str) -> float:
    factor = {"s": 1, "m": 60, "h": 3600}.get(text[-1:])
    return float(text[:-1]) * factor if factor else float(text)


def fraction(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def accuracy(text: str) -> float:
    value = fraction(text)
    return value / 100 if value > 1 and not text.endswith("%") else value


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.split(r"[\s,x×]+", text.strip("()[], "))))


def size(text: str) -> int:
    found = re.fullmatch(r"([0-9.]+) ?([KMGT])I?B?", text.upper())
    if not found:
        raise argparse.ArgumentTypeError(f"give a size with its unit, such as 8G, not {text!r}")
    return int(float(found[1]) * 1024 ** ("KMGT".index(found[2]) + 1))
