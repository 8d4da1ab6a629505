"""One `hotlap tune`, and the recipe that came of it."""

import json
import shutil
import signal
import subprocess
from contextlib import suppress
from typing import Any

from cases import Case, Settings, hotlap

_ENDING_SECONDS = 15


class Search:
    def __init__(self, case: Case, settings: Settings) -> None:
        self._run = settings.work / case.name / "tune"
        self._log = self._run.with_suffix(".log")
        shutil.rmtree(self._run, ignore_errors=True)
        command = hotlap(case, settings, "tune", "--budget", settings.budget, "--out", self._run)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT
            )

    def is_running(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """Interrupted, it keeps its record. Killed, its fork server ends its workers."""
        self._process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_ENDING_SECONDS)
        self._process.kill()
        self._process.wait()

    def found(self) -> dict[str, Any]:
        try:
            result = json.loads((self._run / "result.json").read_text())
        except (OSError, ValueError):
            result = {}
        if not (result.get("best") and (self._run / "recipe.toml").exists()):
            said = self._log.read_text(errors="replace").splitlines()
            return {"failure": "the search failed", "stderr": said[-30:]}
        return {
            "recipe": result["best"]["recipe"],
            "reported": result["best"].get("speedup"),
            "reason": result["best"].get("reason"),
            "elapsed": result["elapsed_seconds"],
        }
