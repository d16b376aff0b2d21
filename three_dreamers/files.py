"""Atomic writes, checksummed reads, content hashes and file locks."""

import contextlib
import fcntl
import hashlib
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import torch

from three_dreamers.console import fail, get_first_line, print_message


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces path once it is complete and synced to disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except RuntimeError as error:  # torch.save wraps the OSError in a RuntimeError
        raise error.__context__ or error from None
    finally:
        partial.unlink(missing_ok=True)


def save_tensors(path: Path, contents: object) -> None:
    with atomic_write(path) as file:
        torch.save(contents, file)


def load_tensors(path: Path) -> Any:
    """torch.load path, after verifying the checksums that torch.save wrote and that torch.load ignores."""
    try:
        with open(path, "rb") as file:
            with zipfile.ZipFile(file) as archive:
                if archive.testzip():
                    raise ValueError("it is damaged (checksum mismatch)")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        fail(f"can't read {path}: {get_first_line(error)}")


def hash_contents(contents: Iterable[bytes]) -> str:
    """Return a short SHA-256 digest of the sequence contents."""
    hashes = b"".join(hashlib.sha256(item).digest() for item in contents)
    return hashlib.sha256(hashes).hexdigest()[:16]


def lock_file(file: IO[str], wait: bool) -> bool:
    """Lock file until it is closed. Return False if another process holds the lock and wait is False."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        print_message(f"{Path(file.name).parent} can't be locked ({error.strerror}); use it from one process only.")
    return True
