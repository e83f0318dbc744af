"""Turning Ctrl-C and SIGTERM into a request to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

STOPS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class StopRequest:
    signal: int = 0


@contextmanager
def deferred_stops() -> Iterator[StopRequest]:
    """Note a signal, to be acted on between updates. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int, _: FrameType | None) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    main = threading.current_thread() is threading.main_thread()  # No other thread may set a handler.
    before = {number: signal.signal(number, note) for number in STOPS if main}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
