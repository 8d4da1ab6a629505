"""A Python function that is written one line at a time."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_VARIABLE = re.compile(r"\bv\d+\b")


class Stale(Exception):
    """For these inputs, the model's code would have taken another path."""


class _Line(NamedTuple):
    targets: tuple[str, ...]
    text: str
    has_effect: bool


class Program:
    """Variables are named v0, v1 and so on. Other objects come in as constants, never as text."""

    def __init__(self) -> None:
        self.calls = 0
        self._lines: list[_Line] = []
        self._constants: dict[str, object] = {"Stale": Stale}
        self._variables = 0
        self._known: dict[str, str] = {}

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def constant(self, value: object) -> str:
        if value is None or type(value) in (bool, int):
            return f"({value})"
        self._constants[name := f"c{id(value)}"] = value
        return name

    def call(self, expression: str, targets: Sequence[str], unpacks: bool = False) -> None:
        self.calls += 1
        left = f"[{', '.join(targets)}] = " if unpacks else "".join(f"{t} = " for t in targets)
        self._lines.append(_Line(tuple(targets), left + expression, True))

    def number(self, expression: str) -> str:
        """A variable for something that is worked out once, and only if it is used."""
        if expression not in self._known:
            self._known[expression] = name = self.variable()
            self._lines.append(_Line((name,), f"{name} = {expression}", False))
        return self._known[expression]

    def require(self, condition: str) -> None:
        if (text := f"if not ({condition}): raise Stale") not in self._known:
            self._known[text] = ""
            self._lines.append(_Line((), text, True))

    def function(self, inputs: Sequence[str], outputs: Sequence[str]) -> Callable[..., list[Any]]:
        """It takes a list of the inputs, and frees each tensor after its last use."""
        body = [f"return [{', '.join(outputs)}]"]
        needed = set(_VARIABLE.findall(body[0]))
        for line in reversed(self._lines):
            if line.has_effect or needed.intersection(line.targets):
                if last_used := set(_VARIABLE.findall(line.text)) - needed:
                    body.append(f"del {', '.join(sorted(last_used))}")
                needed |= last_used
                body.append(line.text)
        body.append(f"[{', '.join(inputs)}] = inputs")
        source = "\n    ".join(["def step(inputs):", *reversed(body)])
        variables: dict[str, Any] = dict(self._constants)
        exec(compile(source, "<replayed decode step>", "exec"), variables)
        step: Callable[..., list[Any]] = variables.pop("step")
        return step
