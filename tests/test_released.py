"""What a release offered is still there. Running this file adds today's surface to the list."""

import inspect
from pathlib import Path

import pytest

import hotlap
from hotlap.cli import main
from hotlap.cli.arguments import COMMANDS
from hotlap.cli.parser import _command_parser
from hotlap.knobs.registry import all_knobs

RELEASED = Path(__file__).with_name("released.txt")


def arguments_of(name, function):
    """Each as a caller relies on it: by its position, by its name, and by its default."""
    yield f"{name}()"
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name}({position}: {each.name})"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{name}({each.name}=...)"
        if each.default is not each.empty:
            yield f"{name}({each.name}={each.default!r})"


def python_surface():
    for module in (hotlap, hotlap.nn):
        for name in module.__all__:
            path, found = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            # Users are handed a Result or an Applied, and never make one.
            if inspect.isfunction(found) or name in ("Workload", "FastSwish"):
                yield from arguments_of(path, found)
            for member, value in vars(found).items() if inspect.isclass(found) else ():
                if not member.startswith("_"):
                    yield f"{path}.{member}"
                    if inspect.isfunction(value):
                        yield from arguments_of(f"{path}.{member}", value)


def command_surface():
    for command in COMMANDS:
        for action in _command_parser(command)._actions:
            for word in action.option_strings or [action.dest]:
                yield f"hotlap {command} {word} (default {action.default!r})"


def knob_surface():
    for name, knob in all_knobs().items():
        values = knob.choices or [f"{knob.minimum}.."]
        yield from (f"knob {name}={value} ({mode})" for value in values for mode in knob.modes)


def surface():
    return {*python_surface(), *command_surface(), *knob_surface()}


def released():
    return set(RELEASED.read_text().splitlines())


def test_nothing_released_is_gone():
    assert released() - surface() == set()


def test_nothing_becomes_public_by_accident():
    assert surface() - released() == set(), "if it is meant, run: python tests/test_released.py"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0
    assert capsys.readouterr().out.startswith(f"usage: hotlap {command}")


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | surface())))
