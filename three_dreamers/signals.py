"""Deferring termination signals, so that a run can save before it exits."""

import contextlib
import os
import signal
from collections.abc import Iterator
from types import FrameType
from typing import Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGXCPU)


def get_exit_code(number: int) -> int:
    """Return the exit status that a shell reports for a process that signal number terminated."""
    return 128 + number


class ShutdownRequested(BaseException):
    """Raised at the first safe point after a termination signal."""

    def __init__(self, number: int) -> None:
        self.code = get_exit_code(number)


class SignalHandler:
    """While it is installed, a signal is only recorded. A second Ctrl-C exits immediately."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.exits_immediately = False

    @contextlib.contextmanager
    def install(self, exit_message: str) -> Iterator[Self]:
        """Handle STOP_SIGNALS inside the block. exit_message is printed on an immediate exit."""
        self.exit_message = exit_message
        previous_handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        if previous_handlers[signal.SIGHUP] == signal.SIG_IGN:  # under nohup, keep ignoring it
            del previous_handlers[signal.SIGHUP]
        for number in previous_handlers:
            signal.signal(number, self.handle_signal)
        try:
            yield self
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self.exits_immediately or self.received == number == signal.SIGINT:
            with contextlib.suppress(OSError):
                os.write(2, f"\n{self.exit_message}\n".encode())
            os._exit(get_exit_code(number))
        self.received = number

    def check(self) -> None:
        """Raise ShutdownRequested if a signal was received. Call this wherever it is safe to stop."""
        if self.received:
            raise ShutdownRequested(self.received)

    @contextlib.contextmanager
    def exit_immediately_on_signal(self) -> Iterator[None]:
        """For long work that has no safe point, directly after a checkpoint."""
        self.check()
        self.exits_immediately = True
        try:
            yield
        finally:
            self.exits_immediately = False
