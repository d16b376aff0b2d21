"""Computes a report's cells: each column's mean on each task, aggregates over tasks, and the published returns."""

from typing import Any

import numpy as np
from scipy import stats

from three_dreamers.commands import SCRIPTS
from three_dreamers.report.columns import Column
from three_dreamers.report.labels import format_label, get_defaults
from three_dreamers.report.load_runs import UNGROUPED_SETTINGS
from three_dreamers.report.published import get_published_returns

Cell = dict[str, Any]  # a row of table.csv

AGGREGATE_ROWS = ("Task mean", "Task median", "IQM [95% interval]")
RESAMPLE_COUNT = 2000
UNSPECIFIED_SETTINGS = {"initial_logit", "mask_as_channel"}  # the papers give no value for these


def matches_protocol(column: Column, defaults: dict[str, Any]) -> bool:
    """Return whether `column` has `defaults`, apart from its backgrounds, and was evaluated on its training task."""
    settings = column.settings
    keys = (defaults.keys() & settings.keys()) - UNGROUPED_SETTINGS - UNSPECIFIED_SETTINGS - {"backgrounds"}
    return "tested_on" not in settings and all(settings[key] == defaults[key] for key in keys)


def compute_iqm(scores: list[np.ndarray]) -> Cell:
    """Return the interquartile mean of `scores`, one (seeds,) array per task, and its stratified bootstrap interval."""

    def trim_mean(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
        return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    cell = {"return": float(trim_mean(*scores))}
    if min(map(len, scores)) > 1:
        result = stats.bootstrap(scores, trim_mean, n_resamples=RESAMPLE_COUNT, method="percentile", rng=0)
        cell["low"], cell["high"] = result.confidence_interval
    return cell


def aggregate_tasks(means: list[float]) -> dict[str, Cell]:
    return {"Task mean": {"return": np.mean(means)}, "Task median": {"return": np.median(means)}}


def compute_measured_cells(column: Column, tasks: list[str], window: int) -> list[Cell]:
    """Return a cell for each task of `column`, and the aggregates if it has a score on all `tasks`."""
    scores = {task: column.get_scores(task, window) for task in tasks if task in column.curves}
    rows: dict[str, Cell] = {}
    for task, seeds in scores.items():
        rows[task] = {"seeds": len(seeds), "left_out": len(column.unfinished.get(task, ()))}
        rows[task]["untrained"] = sum(run.task == task for run in column.untrained)
        if len(seeds) > 0:
            rows[task]["return"] = seeds.mean()
        if len(seeds) > 1:
            rows[task]["deviation"] = seeds.std(ddof=1)
    if sum(len(seeds) > 0 for seeds in scores.values()) == len(tasks):
        rows |= aggregate_tasks([seeds.mean() for seeds in scores.values()])
        rows[AGGREGATE_ROWS[-1]] = compute_iqm(list(scores.values()))
    return [{"column": column.key, "label": column.label, "row": row} | cell for row, cell in rows.items()]


def get_published_cells(column: Column, tasks: list[str]) -> list[Cell]:
    """Return the published returns for the protocol of `column`. --rename does not apply to their labels."""
    script = column.settings["script"]
    if script not in SCRIPTS or not matches_protocol(column, get_defaults(script)):
        return []
    backgrounds = column.settings.get("backgrounds", "")
    label = format_label(column.settings, {} if backgrounds == "none" else {"backgrounds": backgrounds})
    cells = []
    for source, returns in get_published_returns(script, backgrounds, column.settings["steps"]).items():
        rows = {task: {"return": returns[task]} for task in tasks if task in column.curves and task in returns}
        if len(rows) == len(tasks):
            rows |= aggregate_tasks([returns[task] for task in tasks])
        names = {"column": f"{column.key}, published ({source})", "label": f"{label}, published ({source})"}
        cells += [names | {"row": row, "is_published": True} | cell for row, cell in rows.items()]
    return cells


def compute_cells(columns: list[Column], tasks: list[str], window: int) -> list[Cell]:
    cells = []
    for column in columns:
        cells += compute_measured_cells(column, tasks, window) + get_published_cells(column, tasks)
    return cells
