"""The result of a command, as Python users hold it."""

import html
import json
import os
import shutil
from pathlib import Path
from typing import Any, TypeVar

from hotlap.basics.files import expanded, replacing
from hotlap.basics.temporary import TemporaryFolder
from hotlap.recipe import Recipe
from hotlap.report import outputs, terminal
from hotlap.report.html import to_html
from hotlap.report.text import printable
from hotlap.results import folder as folders
from hotlap.results.schema import AnyRecord, Comparison, Gate, Measured, Tuning, Variant
from hotlap.stats.speedup import Speedup

R = TypeVar("R")


class Result:
    """What a command found. Printing it gives the tables; a notebook shows the report."""

    def __init__(self, record: AnyRecord, home: Path | TemporaryFolder) -> None:
        self._record, self._home = record, home
        #: The run folder, once there is one.
        self.folder = home if isinstance(home, Path) else None

    @property
    def baseline(self) -> Measured:
        return self._as(Comparison).baseline

    @property
    def variants(self) -> list[Variant]:
        return self._as(Comparison).variants

    @property
    def gate(self) -> Gate | None:
        """Of `compare` with `fail_above`: `.tripped` is whether a larger slowdown was shown."""
        return self._as(Comparison).gate

    @property
    def recipe(self) -> Recipe:
        """Of `tune`: the winning recipe, which is the baseline's if nothing was faster."""
        return Recipe(self._best().recipe).for_mode(self._record.job.mode)

    @property
    def speedup(self) -> Speedup | None:
        """Of `tune`: `.value`, `.low` and `.high`; None if nothing was faster."""
        return self._best().speedup

    def to_dict(self) -> dict[str, Any]:
        """The contents of `result.json`."""
        content: dict[str, Any] = json.loads(folders.to_json(self._record))
        return content

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run folder. One that already holds another run is refused."""
        path = expanded(folder)
        if self.folder and path.resolve() == self.folder.resolve() and path.exists():
            return path
        made = self._record.made_files()
        with folders.claimed(path, [*outputs.FILE_NAMES, *made]):
            home = self._home if isinstance(self._home, Path) else self._home.path
            for name in made:
                with replacing(path / name) as partial:
                    shutil.copyfile(home / name, partial)
            outputs.write_outputs(path, self._record)
        self.folder = path
        return path

    def __str__(self) -> str:
        return terminal.to_text(outputs.document_of(self._record))

    def __repr__(self) -> str:
        document = outputs.document_of(self._record)
        return f"<{document.title}: {document.answer}>"

    def _repr_html_(self) -> str:
        """In a sandboxed frame, so that the page and the notebook can't touch each other."""
        document = outputs.document_of(self._record)
        title, page = html.escape(printable(document.title)), html.escape(to_html(document))
        return (
            f'<iframe sandbox="allow-scripts" title="{title}" srcdoc="{page}" '
            'style="width:100%;height:720px;border:0;resize:vertical"></iframe>'
        )

    def _as(self, kind: type[R]) -> R:
        if not isinstance(self._record, kind):
            raise AttributeError(f"the result of {self._record.kind} has no such attribute")
        return self._record

    def _best(self) -> Variant:
        best = self._as(Tuning).best
        assert best, "tune always ends with a best recipe"
        return best
