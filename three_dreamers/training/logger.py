"""Accumulating metrics, and logging them to metrics.jsonl and TensorBoard."""

import contextlib
import json
import math
import os
import uuid
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from three_dreamers.console import fail, print_message
from three_dreamers.data import Terms
from three_dreamers.files import atomic_write

HISTOGRAM_PREFIX = "histograms/"  # such a metric is logged as a histogram, and any other as its mean


class MetricAccumulator:
    """Sums each metric's mean on the device, so that only logging synchronizes with the host."""

    def __init__(self) -> None:
        self.tags: list[str] = []
        self.sums = torch.zeros(0)
        self.count = 0  # of the updates in sums
        self.histograms: Terms = {}  # of the latest update

    @torch.no_grad()
    def add(self, metrics: Terms) -> None:
        means = {}
        for tag, value in metrics.items():
            if not tag.startswith(HISTOGRAM_PREFIX):
                means[tag] = value.float().mean()
            elif tag in self.histograms:
                self.histograms[tag].copy_(value)
            else:
                self.histograms[tag] = value.to(torch.float32, copy=True)
        if not self.tags:
            self.tags = list(means)
            self.sums = torch.zeros(len(means), device=means["losses/total"].device)
            self.finite_mask = torch.tensor([must_be_finite(tag) for tag in means], device=self.sums.device)
        if means.keys() != set(self.tags):
            fail(f"every update must log the same metrics, but only some log {', '.join(means.keys() ^ self.tags)}")
        diverged = (self.finite_mask & ~self.sums.isfinite()).any()  # then stop, so the sums show the first cause
        self.sums += torch.where(~diverged, torch.stack([means[tag] for tag in self.tags]), 0)

    def find_non_finite(self) -> list[str]:
        sums = zip(self.tags, self.sums.tolist(), strict=True)
        return [tag for tag, value in sums if must_be_finite(tag) and not math.isfinite(value)]

    def check_finite(self) -> None:
        if tags := self.find_non_finite():
            fail(f"training diverged, with non-finite {', '.join(tags)}; the last good checkpoint is kept")

    def pop_means(self) -> dict[str, float]:
        """Return each metric's mean over the updates since the last call, omitting those that are not finite."""
        self.check_finite()
        means = dict(zip(self.tags, (self.sums / self.count).tolist(), strict=True)) if self.count else {}
        self.sums.zero_()
        self.count = 0
        return {tag: mean for tag, mean in means.items() if math.isfinite(mean)}


def must_be_finite(tag: str) -> bool:
    return tag.startswith("losses/") or tag == "charts/grad_norm"


class Logger:
    """Writes the same scalars to both. A row stays pending until the rows of all earlier steps are complete."""

    def __init__(self, run_dir: Path, state: dict[str, Any], track: bool = False) -> None:
        """state is the checkpoint's state_dict(). Whatever was logged after that checkpoint is discarded."""
        from torch.utils.tensorboard import SummaryWriter

        self.run_dir = run_dir
        self.metrics_path = run_dir / "metrics.jsonl"
        self.pending: dict[int, dict[str, float]] = state.get("pending", {})
        self.last_written_step: int = state.get("last_step", -1)
        for path in self.list_event_files():
            if size := state.get("sizes", {}).get(path.name):
                os.truncate(path, min(size, path.stat().st_size))
            else:
                path.unlink()
        self.discard_later_rows(state.get("row_count", 0))
        self.writer: Any = SummaryWriter(str(run_dir), purge_step=self.last_written_step + 1)  # for a live TensorBoard
        self.writer.flush()
        self.run_id: str = state.get("run_id", uuid.uuid4().hex)
        self.tracker = None
        if track:
            from three_dreamers.training.tracker import Tracker

            self.tracker = Tracker(run_dir, self.run_id)

    def list_event_files(self) -> list[Path]:
        return list(self.run_dir.glob("events.out.tfevents.*"))

    def discard_later_rows(self, expected_row_count: int) -> None:
        """Keep the rows up to last_written_step. They are parsed, since an editor may have re-encoded the file."""
        contents = self.metrics_path.read_bytes() if self.metrics_path.exists() else b""
        lines = {}  # by step
        for line in contents.decode(json.detect_encoding(contents), "replace").splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a blank or partial line
                if (step := json.loads(line)["step"]) <= self.last_written_step:
                    lines[step] = line.strip() + "\n"
        if len(lines) < expected_row_count:
            print_message(f"{self.metrics_path} has lost rows since the checkpoint; the run continues without them.")
        self.row_count = len(lines)
        self.last_written_step = max(lines, default=-1)
        if contents:
            with atomic_write(self.metrics_path) as file:
                file.write("".join(lines.values()).encode())

    def add(self, step: int, values: dict[str, float]) -> None:
        """Log values by tag. If step's row is already written they go to the next step, so steps strictly increase."""
        row = self.pending.setdefault(max(step, self.last_written_step + 1), {})
        row.update({tag: value if isinstance(value, int) else float(value) for tag, value in values.items()})

    def add_histogram(self, step: int, tag: str, values: Tensor) -> None:
        finite = values[values.isfinite()]
        if len(finite):
            self.writer.add_histogram(tag, finite.float().cpu(), step)
            if self.tracker:
                self.tracker.add_histogram(step, tag, finite)

    def add_gif(self, step: int, tag: str, path: Path) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        with Image.open(path) as gif:
            image = Summary.Image(height=gif.height, width=gif.width, encoded_image_string=path.read_bytes())
        self.writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
        if self.tracker:
            self.tracker.add_gif(step, tag, path)

    def flush(self, up_to: int) -> None:
        """Write the pending rows of all steps up to and including up_to."""
        for step in sorted(step for step in self.pending if step <= up_to):
            row = self.pending.pop(step)
            with open(self.metrics_path, "a") as file:
                file.write(json.dumps({"step": step} | row) + "\n")
            self.last_written_step = step
            self.row_count += 1
            for tag, value in row.items():
                self.writer.add_scalar(tag, value, step)
            self.writer.flush()
            if self.tracker:
                self.tracker.add(step, row)

    def state_dict(self) -> dict[str, Any]:
        self.writer.flush()
        sizes = {path.name: path.stat().st_size for path in self.list_event_files()}
        return {
            "pending": self.pending,
            "run_id": self.run_id,
            "sizes": sizes,
            "last_step": self.last_written_step,
            "row_count": self.row_count,
        }

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self.writer.close()
        if self.tracker:
            self.tracker.close()
