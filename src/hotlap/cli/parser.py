"""The command line's arguments."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

from hotlap import defaults
from hotlap.errors import BadInput, unknown
from hotlap.version import __version__

_TARGET_HELP = (
    "resnet20, resnet20-pad, resnet20-plain, resnet18, resnet50, torchvision:NAME, or "
    "file.py:function or package.module:function returning a hotlap.Workload or a module"
)
_EXAMPLES = """examples:
  hotlap profile resnet20
  hotlap tune resnet20
  hotlap tune model.py:workload --mode infer --batch-size 1
  hotlap compare resnet18 channels_last=on fused_optimizer=on,allocator=on
  hotlap compare resnet20 --sweep batch_size=16,32,64,128

Each command has its own --help."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} (see {self.prog} --help)")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    commands = {name: _command_parser(name) for name in _COMMANDS}
    if not argv or argv[0] not in commands:
        if argv and not argv[0].startswith("-"):
            raise unknown("command", argv[0], commands)
        top = _top_parser()
        top.parse_args(argv)
        top.print_help()
        top.exit()
    parser = commands[argv[0]]
    flags = [flag for action in parser._actions for flag in action.option_strings]
    for word in argv[1:]:
        if word.startswith("--") and (flag := word.partition("=")[0]) not in (*flags, "--"):
            raise unknown("option", flag, flags)
    # Intermixed, so that variants may come after options as well as before them.
    return parser.parse_intermixed_args(argv[1:], argparse.Namespace(command=argv[0]))


def _top_parser() -> argparse.ArgumentParser:
    listed = "\n".join(f"  {name:9}{summary}" for name, (summary, _) in _COMMANDS.items())
    parser = _Parser(
        prog="hotlap",
        usage="hotlap COMMAND [TARGET] [options]",
        description=f"Make a PyTorch job faster, and prove it.\n\ncommands:\n{listed}",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"hotlap {__version__}")
    return parser


def _command_parser(name: str) -> argparse.ArgumentParser:
    summary, add_arguments = _COMMANDS[name]
    parser = _Parser(prog=f"hotlap {name}", description=summary, allow_abbrev=False)
    add_arguments(parser)
    return parser


def _profile(parser: argparse.ArgumentParser) -> None:
    _target_options(parser)
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="steps to average over (what fits in a few seconds)")
    add("--profile", metavar="cprofile", help="also write a .prof file, for snakeviz")


def _view(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a run folder, report.html, trace.json or .prof"
    )
    parser.add_argument("--port", type=int, metavar="N", help="the port to use on 127.0.0.1")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def _compare(parser: argparse.ArgumentParser) -> None:
    _target_options(parser)
    add = parser.add_argument
    add("variants", nargs="*", metavar="VARIANT", help="knob=value[,knob=value], or a recipe file")
    add(
        "--sweep",
        action="append",
        default=[],
        metavar="KNOB=A,B,C",
        help="a variant for each value",
    )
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
    _tolerance_option(parser)


def _tune(parser: argparse.ArgumentParser) -> None:
    _target_options(parser)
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
    _tolerance_option(parser)


def _knobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="the device to answer for (the GPU if there is one)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _tolerance_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=fraction,
        default=defaults.TOLERANCE,
        metavar="FRACTION",
        help="how far an approximate knob may move the held-out metric, relative to it (1%%)",
    )


def _target_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help=_TARGET_HELP)
    add = parser.add_argument_group("the workload").add_argument
    add("--mode", default="train", metavar="train|infer", help="what to time (%(default)s)")
    add("--data", metavar="PATH", help="a CIFAR-10 folder (by default, generated images)")
    add("--weights", metavar="FILE", help="safetensors, a torch checkpoint or a Chainer file")
    add("--batch-size", type=int, metavar="N", help="128 for built-in targets")
    add("--image-size", type=int, metavar="PIXELS", help="resize the images")
    add("--num-classes", type=int, metavar="N", help="the head's size, if not the data's")
    add(
        "--normalize",
        metavar="NAME",
        help="cifar10 (default), imagenet, none, or 3 means and 3 deviations",
    )
    add("--input-shape", type=shape, metavar="N,C,H,W", help="for a bare module, batch first")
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


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.split(r"[\s,x×]+", text.strip("()[], "))))


def size(text: str) -> int:
    found = re.fullmatch(r"([0-9.]+) ?([KMGT])I?B?", text.upper())
    if not found:
        raise argparse.ArgumentTypeError(f"give a size with its unit, such as 8G, not {text!r}")
    return int(float(found[1]) * 1024 ** ("KMGT".index(found[2]) + 1))


_COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser], None]]] = {
    "profile": ("Show where time and memory go, by phase, layer and operator", _profile),
    "tune": ("Find the fastest recipe that passes its checks", _tune),
    "compare": ("Time variants against the baseline, and check their results", _compare),
    "view": ("Open a report, a trace or a .prof file in its viewer", _view),
    "knobs": ("List the speed-ups, and whether each is available here", _knobs),
}
