"""Putting off Ctrl-C for the moment that must not be cut in two."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Python's handlers of SIGINT and SIGTERM run after the block, not in it."""
    arrived: list[int] = []
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    if callable(handler := signal.getsignal(number)):
                        stack.callback(signal.signal, number, handler)
                        signal.signal(number, lambda sent, _: arrived.append(sent))
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])
