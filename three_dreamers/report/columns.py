"""Groups into a column the runs that have the same code, data and learning settings."""

import dataclasses
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from three_dreamers.console import fail
from three_dreamers.report.load_runs import UNGROUPED_SETTINGS, Curve, Exclusion, Run, Score, load_runs


@dataclasses.dataclass
class Column:
    settings: dict[str, Any]
    key: str = ""  # every setting that distinguishes it from the other columns
    label: str = ""  # the short name in tables and legends
    curves: dict[str, dict[int, Curve]] = dataclasses.field(default_factory=dict)  # by task and seed
    unfinished: dict[str, list[Curve]] = dataclasses.field(default_factory=dict)  # by task
    untrained: list[Run] = dataclasses.field(default_factory=list)  # scored before their first update

    def get_scores(self, task: str, window: int) -> np.ndarray:
        """Return (seeds,): each run's mean return over the shared evaluations in the last `window` steps."""
        steps = [step for step in self.get_shared_steps(task) if step >= self.settings["steps"] - window]
        return np.array([np.mean([curve[step] for step in steps]) for curve in self.curves[task].values()])

    def get_shared_steps(self, task: str) -> list[int]:
        curves = self.curves[task].values()
        return sorted(set.intersection(*map(set, curves))) if curves else []

    def add_run(self, run: Run) -> str | None:
        """Add `run`, or return the reason to exclude it."""
        steps = self.settings["steps"]
        seeds = self.curves.setdefault(run.task, {})
        truncated = {step: value for step, value in run.curve.items() if step <= steps}
        if steps not in run.curve:
            self.unfinished.setdefault(run.task, []).append(truncated)
            last_step = max(run.curve, default=0)
            status = "is unfinished" if last_step < steps else "has no evaluation"
            return f"{status} at step {steps:,}; its last evaluation is at {last_step:,}."
        if not all(map(math.isfinite, truncated.values())):
            return "has a return that is not finite."
        if run.seed in seeds:
            return "repeats a seed."
        seeds[run.seed] = truncated
        if run.is_untrained:
            self.untrained.append(run)
        return None


def load_columns(
    root: Path, at: int | None, ignore: tuple[str, ...] = (), scores: tuple[Score, ...] = ("training",)
) -> tuple[list[Column], list[Exclusion]]:
    """Return the unnamed columns of the runs under `root`, scored at step `at`, and the excluded paths."""
    runs, exclusions = load_runs(root, at, scores)
    env_sources = defaultdict(set)  # by task
    operational: dict[str, set[str]] = defaultdict(set)  # by script, so that they apply to its older runs too
    ignorable = set(UNGROUPED_SETTINGS)
    for run in runs:
        env_sources[run.task].add(run.settings["env_source"])
        operational[run.settings["script"]].update(run.operational)
        ignorable |= run.settings.keys() - {"script", "steps", "score", "tested_on"}
    ignored = {name.replace("-", "_") for name in ignore}
    if runs and (unknown := ignored - ignorable):
        fail(f"--ignore {' '.join(sorted(unknown))}: the runs have no such setting to average over")

    columns: dict[str, Column] = {}
    for run in runs:
        omitted = ignored | operational[run.settings["script"]]
        if "source" in ignored or len(env_sources[run.task]) == 1:  # only two versions of one task split a column
            omitted.add("env_source")
        settings = {key: value for key, value in run.settings.items() if key not in omitted}
        column = columns.setdefault(json.dumps(settings, sort_keys=True), Column(settings))
        if reason := column.add_run(run):
            exclusions.append((run.path, reason))
    return list(columns.values()), exclusions
