"""Compares a report's columns with a baseline, and exports each seed's score for rliable (Agarwal et al., 2021)."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import stats

from three_dreamers.console import fail
from three_dreamers.report.aggregate import Cell
from three_dreamers.report.columns import Column

IMPROVEMENT_ROW = "P(improvement)"
RESAMPLE_COUNT = 10_000


def find_baseline(columns: list[Column], name: str) -> Column:
    """Return the column whose label or key is `name`, or else the only column of the script `name`."""
    matches = [column for column in columns if name in (column.label, column.key)]
    matches = matches or [column for column in columns if column.settings["script"] == name]
    if len(matches) != 1:
        labels = ", ".join(f'"{column.label}"' for column in columns)
        fail(f'--baseline "{name}" must name one column; the labels are {labels}')
    return matches[0]


def estimate_with_interval(statistic: Callable[..., np.ndarray], samples: list[np.ndarray]) -> Cell:
    """Return `statistic` of `samples`, and its 95% percentile interval if each has several seeds to resample."""
    cell = {"return": float(statistic(*samples, axis=-1))}
    if min(map(len, samples)) > 1:
        result = stats.bootstrap(samples, statistic, n_resamples=RESAMPLE_COUNT, batch=500, method="percentile", rng=0)
        cell["low"], cell["high"] = result.confidence_interval
    return cell


def compute_mean_difference(scores: np.ndarray, baseline_scores: np.ndarray, axis: int) -> np.ndarray:
    return scores.mean(axis) - baseline_scores.mean(axis)


def compute_improvement_probability(*samples: np.ndarray, axis: int) -> np.ndarray:
    """Return P(score > baseline score), where ties count half, averaged over tasks.

    `samples` has the scores (..., seeds) and then the baseline's, for each task. scipy always passes `axis` = -1.
    """
    pairs = zip(samples[::2], samples[1::2], strict=True)
    mean_signs = [np.sign(scores[..., None] - baseline[..., None, :]).mean((-2, -1)) for scores, baseline in pairs]
    return (1 + np.mean(mean_signs, axis=0)) / 2


def compare_columns(columns: list[Column], baseline: Column, tasks: list[str], window: int) -> list[Cell]:
    """Return, for each other column, its difference on each task that both have, and its probability of improvement."""
    cells = []
    for column in columns:
        shared_tasks = [task for task in tasks if column.curves.get(task) and baseline.curves.get(task)]
        if column is baseline or not shared_tasks:
            continue
        pairs = {task: [column.get_scores(task, window), baseline.get_scores(task, window)] for task in shared_tasks}
        rows = {task: estimate_with_interval(compute_mean_difference, pair) for task, pair in pairs.items()}
        samples = [scores for pair in pairs.values() for scores in pair]
        rows[IMPROVEMENT_ROW] = estimate_with_interval(compute_improvement_probability, samples)
        names = {"column": f"{column.key} versus {baseline.key}", "label": column.label, "baseline": baseline.label}
        cells += [names | {"row": row} | cell for row, cell in rows.items()]
    return cells


def write_scores(path: Path, columns: list[Column], tasks: list[str], window: int) -> None:
    """Write every seed's score, and a (seeds, tasks) matrix for each column with equally many seeds on all `tasks`."""
    by_seed = {}
    matrices = {}
    for column in columns:
        scores = {}  # by task, then by seed
        for task in filter(column.curves.get, tasks):
            scores[task] = dict(sorted(zip(column.curves[task], column.get_scores(task, window), strict=True)))
        by_seed[column.label] = scores
        if len(scores) == len(tasks) and len(set(map(len, scores.values()))) == 1:
            matrices[column.label] = np.transpose([list(seeds.values()) for seeds in scores.values()]).tolist()
    path.write_text(json.dumps({"tasks": tasks, "scores": matrices, "by_seed": by_seed}, indent=2))
