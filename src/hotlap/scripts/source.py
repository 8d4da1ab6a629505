"""A user's source file: finding calls and statements in it, and changing them as a diff."""

import ast
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress


class CannotEdit(Exception):
    """The change has no place in the source that is certain to be right."""


def callee(call: ast.Call) -> str:
    """Such as "Adam" for `torch.optim.Adam(...)`."""
    return ast.unparse(call.func).rpartition(".")[2]


class Source:
    """Changes refer to the original text, and leave the rest of it as it is, byte for byte."""

    def __init__(self, content: bytes) -> None:
        try:
            self.tree = ast.parse(content.decode())
        except (SyntaxError, ValueError):  # another encoding, or a byte order mark
            raise CannotEdit from None
        self._content, self._lines = content, content.splitlines(keepends=True)
        self._newline = "\r\n" if b"\r\n" in content else "\n"
        self._changes: list[tuple[int, int, str]] = []

    def calls(self) -> Iterator[ast.Call]:
        return (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))

    def call_at(self, line: int, name: str) -> ast.Call:
        """The only call on this line of something whose name ends in `name`."""
        found = [
            call
            for call in self.calls()
            if line in (call.lineno, call.func.end_lineno) and callee(call).endswith(name)
        ]
        if len(found) != 1:
            raise CannotEdit
        return found[0]

    def statements_at(self, line: int) -> list[ast.stmt]:
        """Those that hold this line, from the outermost in."""
        statements = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        return [each for each in statements if each.lineno <= line <= (each.end_lineno or 0)]

    def mentions(self, name: str) -> bool:
        return bool(re.search(rf"\b{name}\b", self._content.decode()))

    def text_of(self, node: ast.expr) -> str:
        return self._content[slice(*self._span(node))].decode()

    def replace(self, node: ast.expr, text: str) -> None:
        self._changes.append((*self._span(node), text))

    def set_keywords(self, call: ast.Call, values: Mapping[str, str], positional: int) -> None:
        """`positional` is how many arguments the callee takes before any of these."""
        if len(call.args) > positional or any(isinstance(a, ast.Starred) for a in call.args):
            raise CannotEdit
        new = dict(values)
        for keyword in call.keywords:
            if keyword.arg and keyword.arg in new:
                self.replace(keyword.value, new.pop(keyword.arg))
        if not new:
            return
        match [keyword.value for keyword in call.keywords if keyword.arg is None]:
            case []:
                self._append(call, [f"{key}={value}" for key, value in new.items()])
            case [mapping]:  # which may have the same keys
                listed = ", ".join(f'"{key}": {value}' for key, value in new.items())
                given = self.text_of(mapping)
                given = given if given.isidentifier() else f"({given})"
                self.replace(mapping, f"{{**{given}, {listed}}}")
            case _:
                raise CannotEdit

    def insert_before(self, statement: ast.stmt, lines: Sequence[str]) -> None:
        indent = self._lines[statement.lineno - 1][: statement.col_offset].decode()
        if indent.strip():  # it shares its line
            raise CannotEdit
        first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", [])])
        self._insert(first, [line and indent + line for line in lines])

    def insert_after(self, statement: ast.stmt, lines: Sequence[str]) -> None:
        """Of a statement at the top level."""
        self._insert((statement.end_lineno or 0) + 1, lines)

    def diff(self, name: str) -> str:
        changed = self._content
        for start, end, text in sorted(self._changes, key=lambda change: change[:2])[::-1]:
            changed = changed[:start] + text.encode() + changed[end:]
        try:
            compile(changed, name, "exec", dont_inherit=True)
        except SyntaxError:
            raise CannotEdit from None
        old, new = (re.findall(r".*\n|.+", each.decode()) for each in (self._content, changed))
        # A tab ends a name that has spaces.
        lines = difflib.unified_diff(old, new, f"a/{name}\t", f"b/{name}\t")
        unended = "\n\\ No newline at end of file\n"
        return "".join(line if line.endswith("\n") else line + unended for line in lines)

    def _append(self, call: ast.Call, arguments: list[str]) -> None:
        start, end = self._span(call)
        close, listed = end - 1, ", ".join(arguments)
        last = [each.lineno for each in call.keywords or call.args][-1:]
        ways = [(close, f", {listed}"), (close, f" {listed}" if last else listed)]
        if last and self._lines[(call.end_lineno or 0) - 1].lstrip().startswith(b")"):
            indent = re.split(rb"\S", self._lines[last[0] - 1])[0].decode()
            own_lines = "".join(f"{indent}{each},{self._newline}" for each in arguments)
            ways.insert(0, (self._offset(call.end_lineno or 0), own_lines))
        for at, text in ways:  # which parses depends on whether a comma is there already
            with suppress(SyntaxError):
                before, after = self._content[start:at].decode(), self._content[at:end].decode()
                ast.parse(f"({before}{text}{after})")
                self._changes.append((at, at, text))
                return
        raise CannotEdit

    def _insert(self, line: int, lines: Sequence[str]) -> None:
        at = self._offset(line)
        self._changes.append((at, at, "".join(each + self._newline for each in lines)))

    def _offset(self, line: int, column: int = 0) -> int:
        return sum(map(len, self._lines[: line - 1])) + column

    def _span(self, node: ast.expr) -> tuple[int, int]:
        end = self._offset(node.end_lineno or 0, node.end_col_offset or 0)
        return self._offset(node.lineno, node.col_offset), end
