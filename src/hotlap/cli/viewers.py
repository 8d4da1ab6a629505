"""`hotlap view`: the right viewer for a file, reachable from this machine only."""

import importlib.util
import os
import shutil
import sys
import webbrowser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from hotlap.errors import BadInput, missing_file
from hotlap.report.outputs import REPORT
from hotlap.results.folder import RESULT

_LOOPBACK = "127.0.0.1"
_PERFETTO = "https://ui.perfetto.dev"
_PERFETTO_PORT = 9001  # the only local port that its page may fetch from


def view(path: Path, port: int | None, browser: bool) -> None:
    if path.is_dir() or path.name == RESULT:
        path = (path if path.is_dir() else path.parent) / REPORT
    if not path.is_file():
        raise missing_file("file", path)
    if path.suffix == ".prof":
        _snakeviz(path, port, browser)
    elif path.suffix == ".json":
        port = _PERFETTO_PORT if port is None else port
        _serve(path, "application/json", port, f"{_PERFETTO}/#!/?url=", browser)
    elif path.suffix == ".html":
        _serve(path, "text/html; charset=utf-8", port or 0, "", browser)
    else:
        raise BadInput(
            f"no viewer for {path}: give a run folder, a report, a trace or a .prof file"
        )


def _snakeviz(path: Path, port: int | None, browser: bool) -> None:
    if importlib.util.find_spec("snakeviz") is None:
        raise BadInput('snakeviz is not installed: pip install ".[viewers]" in the hotlap folder')
    options = ["--hostname", _LOOPBACK, *(["--port", str(port)] if port else [])]
    options += [] if browser else ["--server"]
    os.execv(
        sys.executable, [sys.executable, "-u", "-m", "snakeviz", *options, str(path.resolve())]
    )


def _serve(path: Path, content_type: str, port: int, opener: str, browser: bool) -> None:
    """Serve this one file, and nothing else, until interrupted."""
    route = f"/view{path.suffix}"

    class OneFile(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # A page elsewhere can point its own host name at loopback, so check the name too.
            host = self.headers.get("Host", "").partition(":")[0]
            if self.path != route or host not in (_LOOPBACK, "localhost"):
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(path.stat().st_size))
            if opener:
                self.send_header("Access-Control-Allow-Origin", _PERFETTO)
            self.end_headers()
            with path.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    try:
        server = ThreadingHTTPServer((_LOOPBACK, port), OneFile)
    except (OSError, OverflowError) as error:
        raise BadInput(f"can't listen on port {port}: {error}") from None
    with server:
        address = f"{opener}http://{_LOOPBACK}:{server.server_port}{route}"
        print(f"Open {address} (Ctrl-C stops the viewer)", flush=True)
        if opener:
            print(
                "The trace stays on this machine. Offline, load it in chrome://tracing.", flush=True
            )
        if browser:
            webbrowser.open(address)
        server.serve_forever()
