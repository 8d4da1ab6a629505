"""The `hotlap` command. Nothing heavy is imported until the arguments have been read."""

import signal
import sys
import time
from collections.abc import Sequence

from hotlap.cli.parser import parse_arguments
from hotlap.errors import HotlapError
from hotlap.report.text import printable

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    began = time.monotonic()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # an ASCII-only log must not end a finished run
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
        from hotlap.cli import commands

        commands.run(arguments, began)
    except KeyboardInterrupt:
        print("hotlap: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        return 1
    except (HotlapError, OSError) as error:
        print(f"hotlap: error: {printable(str(error))}", file=sys.stderr)
        return error.exit_code if isinstance(error, HotlapError) else 1
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
