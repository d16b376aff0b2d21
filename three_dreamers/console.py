"""Terminal output: messages, progress bars and errors."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, TextIO

from tqdm import tqdm

TERMINAL_REFRESH_SECONDS = 0.5  # of a progress bar
LOG_FILE_REFRESH_SECONDS = 30


class UserError(SystemExit, Exception):
    """An error that the user can fix. Uncaught, it exits with status 1 and its message, without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = f"error: {message}"


def fail(message: str) -> NoReturn:
    """Raise UserError. message names the cause and the remedy."""
    raise UserError(message)


def print_message(message: str) -> None:
    """Print message above the progress bar."""
    tqdm.write(message)
    sys.stdout.flush()


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def make_progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Return a tqdm that refreshes rarely when stderr is a file."""
    refresh = TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else LOG_FILE_REFRESH_SECONDS
    return tqdm(items, mininterval=refresh, maxinterval=2 * LOG_FILE_REFRESH_SECONDS, dynamic_ncols=True, **options)


class BrokenPipeSafeStream:
    """An output stream that discards its output once its reader has exited, as after `| head` or a closed terminal."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self.redirect_on_error():
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self.redirect_on_error():
            self.stream.flush()

    def close(self) -> None:
        """Leave the wrapped stream open. absl's logging closes its stream once that is no longer sys.stderr."""

    @contextlib.contextmanager
    def redirect_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            with open(os.devnull, "w") as devnull:
                os.dup2(devnull.fileno(), self.stream.fileno())


@contextlib.contextmanager
def ignore_broken_pipe() -> Iterator[None]:
    stdout = BrokenPipeSafeStream(sys.stdout)
    stderr = BrokenPipeSafeStream(sys.stderr)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        yield
