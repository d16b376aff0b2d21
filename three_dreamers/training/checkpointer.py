"""Writing checkpoint.pt and the files of replay/, and restoring a replay from them."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from three_dreamers.config import FORMAT
from three_dreamers.console import UserError, fail
from three_dreamers.data import Obs, Terms
from three_dreamers.files import load_tensors, save_tensors
from three_dreamers.snapshot import snapshot_replay

if TYPE_CHECKING:
    from common import Replay

type ReplayFile = tuple[str, int, int]  # its name, its first row, and the row after its last

STEPS_PER_FILE = 4096  # limits the memory that saving and loading need
CHECKSUM_MODULUS = 2**31 - 1  # a prime, so that every byte counts


class Checkpointer:
    """Each save writes new replay files only: images and extras once unless edited, and the rest every time."""

    def __init__(self, run_dir: Path, replay: Replay) -> None:
        self.run_dir = run_dir
        self.replay_directory = run_dir / "replay"
        self.replay = replay
        self.frame_files: list[ReplayFile] = []
        self.own_files: set[str] = set()  # the names of those that no other run lists
        self.checksums: dict[str, float] = {}  # of the rows of each of frame_files, by name

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Replacing checkpoint.pt commits a save. Until then, the previous one and its replay files are intact."""
        index = self.save_replay()
        save_tensors(self.run_dir / "checkpoint.pt", {"format": FORMAT, **checkpoint, "replay": index})
        self.delete_unlisted_files(index)

    def save_replay(self) -> dict[str, Any]:
        """Write the replay files, and return their index."""
        replay = self.replay
        self.replay_directory.mkdir(exist_ok=True)
        frame_fields = self.get_frame_fields()
        other_fields = [name for name in replay.data if name not in frame_fields]
        kept = [(name, start, stop) for name, start, stop in self.frame_files if stop > replay.oldest_row]
        complete = [(name, start, stop) for name, start, stop in kept if start >= replay.oldest_row]
        if any(self.compute_checksum(start, stop) != self.checksums[name] for name, start, stop in complete):
            kept = []
        first_unsaved_row = kept[-1][-1] if kept else replay.oldest_row
        self.frame_files = [*kept, *self.write_files("frames", frame_fields, first_unsaved_row)]
        self.record_checksums()
        files = [*self.frame_files, *self.write_files("steps", other_fields, replay.oldest_row)]
        self.own_files |= {name for name, _, _ in files}
        return {
            "files": files,
            "run_dir": str(self.run_dir.resolve()),
            "oldest_row": replay.oldest_row,
            "row_count": replay.row_count,
            "online_cursor": int(replay.online_cursor),
            "capacity": replay.capacity,
            "tensors": {path: tensor.to("cpu", copy=True) for path, tensor in self.get_subclass_tensors().items()},
        }

    def get_frame_fields(self) -> list[str]:
        return [name for name in self.replay.data if name == "image" or name.startswith(Obs.EXTRA)]

    def compute_checksum(self, start: int, stop: int) -> float:
        """Return a value that changes when a fork edits the images or the extras in rows start .. stop - 1."""
        checksum = 0.0
        for first, end in self.split_rows(start, stop):
            image, *extras = (self.get_rows(name, first, end).flatten() for name in self.get_frame_fields())
            if len(image):  # it is empty for an agent without pixels
                checksum += int(image.view(torch.int64).sum()) % CHECKSUM_MODULUS
            checksum += sum(float(extra.double().sum()) for extra in extras)
        return checksum

    def record_checksums(self) -> None:
        for name, start, stop in self.frame_files:
            if name not in self.checksums and start >= self.replay.oldest_row:
                self.checksums[name] = self.compute_checksum(start, stop)

    def get_subclass_tensors(self) -> Terms:
        """Return the tensors that a subclass of Replay keeps outside self.data."""
        tensors = snapshot_replay(self.replay).tensors
        saved_elsewhere = set(map(id, [*self.replay.data.values(), self.replay.span, self.replay.online_cursor]))
        return {path: tensor.detach() for path, tensor in tensors.items() if id(tensor) not in saved_elsewhere}

    def load_replay(self, index: dict[str, Any]) -> None:
        replay = self.replay
        replay.set_row_range(index["oldest_row"], index["row_count"])
        replay.online_cursor.fill_(index["online_cursor"])
        if self.check_ownership(index):
            self.frame_files = [file for file in index["files"] if file[0].startswith("frames")]
            self.own_files = {name for name, _, _ in index["files"]}
        for path, tensor in self.get_subclass_tensors().items():
            if path in index.get("tensors", {}):
                self.restore_tensor(path, tensor, index["tensors"][path], index["capacity"])
        loaded: set[str] = set()
        for file_name, first_row, end_row in index["files"]:
            fields = self.read_file(file_name)
            loaded |= fields.keys()
            for start, stop in self.split_rows(max(first_row, replay.oldest_row), end_row):
                for name in fields.keys() & replay.data.keys():
                    self.get_rows(name, start, stop).copy_(fields[name][start - first_row : stop - first_row])
        self.record_checksums()
        if loaded and (missing := ", ".join(sorted(replay.data.keys() - loaded))):
            fail(f"{self.replay_directory} has no {missing}; the run's source/ has the code that wrote it")

    def check_ownership(self, index: dict[str, Any]) -> bool:
        """Return whether index's files are known to be this run's alone. Raise UserError if they are another's."""
        if "run_dir" not in index:  # an earlier format
            return not self.replay_directory.is_symlink()
        original = Path(index["run_dir"])
        is_copy = (original / "replay").exists() and not original.samefile(self.run_dir)
        if is_copy and self.replay_directory.exists() and self.replay_directory.samefile(original / "replay"):
            fail(
                f"--run-dir {self.run_dir} is a copy of {original} and shares its replay/ through a link, so resuming "
                "it would delete that run's files; copy it with cp -aL"
            )
        return True

    def restore_tensor(self, path: str, tensor: Tensor, saved: Tensor, saved_capacity: int) -> None:
        """Copy saved to tensor. One with an entry for each row or slot follows a change of the capacity."""
        capacity = self.replay.capacity
        if tensor.shape == saved.shape:
            tensor.copy_(saved)
        elif tensor.shape[1:] == saved.shape[1:] and len(tensor) * saved_capacity == len(saved) * capacity:
            rows = torch.arange(self.replay.oldest_row, self.replay.row_count)
            saved_rows = saved.view(saved_capacity, -1)[rows % saved_capacity]
            tensor.view(capacity, -1)[rows % capacity] = saved_rows.to(tensor)
        else:
            fail(f"{path} is {tuple(tensor.shape)}, but was {tuple(saved.shape)} when saved; index it by row first")

    def split_rows(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Split rows start .. stop - 1 into ranges that are contiguous in the ring buffer and fit in one file."""
        capacity = self.replay.capacity
        while start < stop:
            end = min(stop, start + max(1, STEPS_PER_FILE // self.replay.envs), start - start % capacity + capacity)
            yield start, end
            start = end

    def get_rows(self, name: str, start: int, stop: int) -> Tensor:
        return self.replay.data[name][start % self.replay.capacity :][: stop - start]

    def write_files(self, prefix: str, names: Sequence[str], first_row: int) -> Iterator[ReplayFile]:
        for start, stop in self.split_rows(first_row, self.replay.row_count):
            path = self.replay_directory / f"{prefix}-{start}-{uuid.uuid4().hex[:8]}.pt"
            save_tensors(path, {name: self.get_rows(name, start, stop).to("cpu", copy=True) for name in names})
            yield path.name, start, stop

    def read_file(self, file_name: str) -> Terms:
        try:
            fields = load_tensors(self.replay_directory / file_name)
        except UserError as error:
            fail(
                f"{error}. The run can't resume without its replay, but --eval-only still evaluates it, and "
                f"--init-from {self.run_dir} starts a new run from its parameters"
            )
        if "z" in fields and "state" in self.replay.data:  # formats 1 and 2 packed a subclass's states too
            fields["state"] = self.replay.core.unpack_state(fields)
        return fields

    def delete_unlisted_files(self, index: dict[str, Any]) -> None:
        listed = {name for name, _, _ in index["files"]}
        may_be_shared = self.replay_directory.is_symlink()
        for path in self.replay_directory.glob("*-*.pt*"):
            if path.name not in listed and (path.name in self.own_files or not may_be_shared):
                path.unlink()
        self.own_files &= listed
