"""Reading the command line."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

from hotlap.cli.arguments import COMMANDS
from hotlap.cli.options import KNOB_FLAGS
from hotlap.errors import BadInput, unknown
from hotlap.targets.spec import MODULE, is_script
from hotlap.version import __version__

_SWITCH_VALUE = re.compile(
    r"on|off|true|false|yes|no|auto|.{1,2}\d\d|script|trace|default|(reduce|max|cpp)-.*", re.I
)
# argparse would take "-m NAME" for an option.
_MODULE_WORD = "\0"
_EXAMPLES = """examples:
  hotlap profile train.py -- --lr 0.1
  hotlap tune train.py --out runs/tuned -- --lr 0.1
  hotlap run train.py --recipe runs/tuned/recipe.toml -- --lr 0.1
  hotlap profile resnet20
  hotlap tune model.py:workload --mode infer --batch-size 1
  hotlap train resnet20 --data cifar10 --epochs 5 --recipe runs/tuned/recipe.toml
  hotlap compare resnet18 channels_last=on fused_optimizer=on,allocator=on
  hotlap compare resnet20 --sweep batch_size=16,32,64,128

Each command has its own --help."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} (see {self.prog} --help)")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    commands = {name: _command_parser(name) for name in COMMANDS}
    if not argv or argv[0] not in commands:
        if argv and not argv[0].startswith("-"):
            raise unknown("command", argv[0], commands)
        top = _top_parser()
        top.parse_args(argv)
        top.print_help()
        top.exit()
    parser = commands[argv[0]]
    ours, arguments = _without_script_arguments(list(argv[1:]))
    flags = [flag for action in parser._actions for flag in action.option_strings]
    for word in ours:
        if word.startswith("--") and (flag := word.partition("=")[0]) not in (*flags, "--"):
            error = unknown("option", flag, flags)
            if script := next(filter(is_script, ours), None):
                error = BadInput(
                    f"{error} The script's own go after two dashes: {script} -- {flag}"
                )
            raise error
    words = list(map(_for_argparse, ours, [*ours[1:], ""]))
    # Intermixed, so that variants may come after options as well as before them.
    parsed = parser.parse_intermixed_args(words, argparse.Namespace(command=argv[0]))
    for name in vars(parsed).keys() & {"target", "against"}:
        if (given := getattr(parsed, name)) and given.startswith(_MODULE_WORD):
            setattr(parsed, name, given.replace(_MODULE_WORD, MODULE))
    parsed.argv, parsed.arguments = [argv[0], *ours], tuple(arguments)
    return parsed


def _for_argparse(word: str, following: str) -> str:
    bare_value = KNOB_FLAGS.get(word, (None, None))[1]
    # A bare switch must not take the target or a variant after it for its value.
    if bare_value and not _SWITCH_VALUE.fullmatch(following):
        return f"{word}={bare_value}"
    return word.replace(MODULE, _MODULE_WORD, 1) if word.startswith(MODULE) else word


def _without_script_arguments(words: list[str]) -> tuple[list[str], list[str]]:
    """Our words, with `-m NAME` as one, and those after `--` if they are a script's."""
    end = words.index("--") if "--" in words else len(words)
    ours = words[:end]
    while "-m" in ours[:-1]:
        at = ours.index("-m")
        ours[at : at + 2] = [MODULE + ours[at + 1]]
    return (ours, words[end + 1 :]) if any(map(is_script, ours)) else (words, [])


def _top_parser() -> argparse.ArgumentParser:
    listed = "\n".join(f"  {name:9}{summary}" for name, (summary, _) in COMMANDS.items())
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
    summary, add_arguments = COMMANDS[name]
    parser = _Parser(prog=f"hotlap {name}", description=summary, allow_abbrev=False)
    add_arguments(parser)
    return parser
