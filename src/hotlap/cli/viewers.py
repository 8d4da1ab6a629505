"""`hotlap view`: the right viewer for a file, reachable from this machine only."""

import importlib.util
import io
import os
import re
import shutil
import sys
import webbrowser
from glob import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from hotlap.errors import BadInput, missing_file, not_installed
from hotlap.report.outputs import REPORT
from hotlap.results.folder import RESULT

_LOOPBACK = "127.0.0.1"
_PERFETTO = "https://ui.perfetto.dev"
_PERFETTO_PORT = 9001  # the only local port that its page may fetch from
_HTML, _BYTES = "text/html; charset=utf-8", "application/octet-stream"
_TYPES = {"": _HTML, ".html": _HTML, ".js": "text/javascript", ".css": "text/css"}
_TYPES[".json"] = "application/json"
# The browser then lets the page reach nothing else. The cookie stops it asking where we are.
_OFFLINE = {
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' data: blob:",
    "Set-Cookie": "consent=1; SameSite=Strict",
}

Page = Path | bytes


def view(path: Path, port: int | None, browser: bool) -> None:
    if path.is_dir() or path.name == RESULT:
        path = (path if path.is_dir() else path.parent) / REPORT
    if not path.is_file():
        raise missing_file("file", path)
    if path.suffix == ".prof":
        _snakeviz(path, port, browser)
    elif path.suffix == ".json":
        port = _PERFETTO_PORT if port is None else port
        allowed = {"Access-Control-Allow-Origin": _PERFETTO}
        _serve({"/view.json": path}, port, browser, allowed, f"{_PERFETTO}/#!/?url=")
    elif path.suffix == ".html":
        _serve({"/view.html": path}, port or 0, browser, {})
    elif path.suffix.lower() in (".onnx", ".pt2", ".xml"):
        _serve(_netron(path), port or 0, browser, _OFFLINE)
    else:
        raise BadInput(
            f"no viewer for {path}: give a run folder, a report, a trace, a .prof or an .onnx file"
        )


def _snakeviz(path: Path, port: int | None, browser: bool) -> None:
    if importlib.util.find_spec("snakeviz") is None:
        raise BadInput(not_installed("snakeviz", "viewers"))
    options = ["--hostname", _LOOPBACK, *(["--port", str(port)] if port else [])]
    options += [] if browser else ["--server"]
    os.execv(
        sys.executable, [sys.executable, "-u", "-m", "snakeviz", *options, str(path.resolve())]
    )


def _netron(path: Path) -> dict[str, Page]:
    """Netron's own files, from our server: its page would otherwise report to its makers."""
    found = importlib.util.find_spec("netron")
    if found is None or found.origin is None:
        raise BadInput(not_installed("netron", "viewers"))
    folder = Path(found.origin).parent
    pages: dict[str, Page] = {f"/{file.name}": file for file in folder.glob("*.*")}
    pages |= {
        f"/data/{quote(file.name)}": file for file in path.parent.glob(f"{escape(path.stem)}.*")
    }
    # Version 0.0.0 is how it knows a build that must send nothing.
    about = '<meta name="version" content="0.0.0">'
    about += f'<meta name="file" content="/data/{quote(path.name)}">'
    page = re.sub(
        r'<meta name="(version|date)".*?>', "", (folder / "index.html").read_text("utf-8")
    )
    return {"/": page.replace("<title>", f"{about}<title>", 1).encode()} | pages


def _serve(
    pages: dict[str, Page], port: int, browser: bool, headers: dict[str, str], opener: str = ""
) -> None:
    """Serve these routes, and nothing else, until interrupted. The first is the one to open."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # A page elsewhere can point its own host name at loopback, so check the name too.
            host, route = self.headers.get("Host", "").partition(":")[0], urlsplit(self.path).path
            if route not in pages or host not in (_LOOPBACK, "localhost"):
                self.send_error(404)
                return
            page = pages[route]
            self.send_response(200)
            self.send_header("Content-Type", _TYPES.get(Path(route).suffix, _BYTES))
            size = len(page) if isinstance(page, bytes) else page.stat().st_size
            for name, value in (headers | {"Content-Length": str(size)}).items():
                self.send_header(name, value)
            self.end_headers()
            with io.BytesIO(page) if isinstance(page, bytes) else page.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    try:
        server = ThreadingHTTPServer((_LOOPBACK, port), Handler)
    except (OSError, OverflowError) as error:
        raise BadInput(f"can't listen on port {port}: {error}") from None
    with server:
        address = f"{opener}http://{_LOOPBACK}:{server.server_port}{next(iter(pages))}"
        print(f"Open {address} (Ctrl-C stops the viewer)", flush=True)
        if opener:
            print(
                "The trace stays on this machine. Offline, load it in chrome://tracing.", flush=True
            )
        if browser:
            webbrowser.open(address)
        server.serve_forever()
