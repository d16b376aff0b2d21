"""Plots a report's learning curves. The color encodes the method, and the line style the visual condition."""

import json
import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from three_dreamers.commands import SCRIPTS
from three_dreamers.report.aggregate import matches_protocol
from three_dreamers.report.columns import Column
from three_dreamers.report.labels import CONDITION_SETTINGS, get_defaults
from three_dreamers.report.published import OFFICIAL_MEANS, OFFICIAL_STDS, OFFICIAL_STEPS
from three_dreamers.report.tables import escape_unprintable

# The first three belong to SCRIPTS in every report. The first seven are colorblind-safe.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#7f3c8d", "#8c564b", "#a6a600")
LINE_STYLES = ("-", "--", ":", "-.", (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)))
MARKERS = (".", "x", "+", "1")  # for lines with the same color and style, such as one method at two step counts
OFFICIAL_COLOR = "0.6"
PANEL_INCHES = 3.2, 2.5


def assign_line_styles(columns: list[Column]) -> list[dict[str, Any]]:
    """Return the keyword arguments of `Axes.plot` for each of `columns`."""
    colors: dict[str, int] = {}  # by method
    for column in sorted(columns, key=lambda column: len(column.key)):  # a script's plainest variant gets its color
        script = column.settings["script"]
        reserved = [SCRIPTS.index(script)] if script in SCRIPTS else []
        candidates = [*reserved, *range(len(SCRIPTS), len(SCRIPTS) + len(columns) + 1)]
        unused = next(index for index in candidates if index not in colors.values())
        colors.setdefault(serialize_settings(column, condition=False), unused)
    conditions: dict[str, int] = {}
    styles: list[dict[str, Any]] = []
    for column in columns:
        color = colors[serialize_settings(column, condition=False)]
        condition = conditions.setdefault(serialize_settings(column, condition=True), len(conditions))
        line = {"color": COLORS[color % len(COLORS)], "linestyle": LINE_STYLES[condition % len(LINE_STYLES)]}
        duplicate_count = sum(line.items() <= style.items() for style in styles)
        styles.append(line | {"marker": MARKERS[duplicate_count % len(MARKERS)], "markersize": 4})
    return styles


def serialize_settings(column: Column, condition: bool) -> str:
    """Return the settings of the visual condition if `condition`, else those of the method, as JSON."""
    keys = [key for key in column.settings if (key in CONDITION_SETTINGS) == condition and key != "steps"]
    return json.dumps({key: column.settings[key] for key in keys}, sort_keys=True)


def plot_band(axes: Axes, steps: Any, mean: np.ndarray, std: Any, color: str, zorder: int) -> None:
    axes.fill_between(steps, mean - std, mean + std, color=color, alpha=0.2, linewidth=0, zorder=zorder)


def plot_column(axes: Axes, column: Column, task: str, style: dict[str, Any]) -> list[Any]:
    """Plot the finished runs' mean and standard deviation, and each unfinished run thinly. Return the lines."""
    lines = []
    thin: dict[str, Any] = style | {"linewidth": 0.7, "markersize": 2}
    for curve in column.unfinished.get(task, ()):
        lines += axes.plot(list(curve), list(curve.values()), **thin)
    if curves := list(column.curves.get(task, {}).values()):
        steps = column.get_shared_steps(task)
        returns = np.array([[curve[step] for step in steps] for curve in curves])
        lines += axes.plot(steps, returns.mean(0), **style)
        if len(curves) > 1:
            plot_band(axes, steps, returns.mean(0), returns.std(0, ddof=1), style["color"], zorder=1)
    return lines


def plot_official(axes: Axes, columns: list[Column], task: str) -> list[Any]:
    """Plot the official curve up to the last plotted step, if a column has DreamerV3's protocol. Return the lines."""
    defaults = get_defaults("common")
    clean = [column for column in columns if column.settings.get("backgrounds") == "none" and task in column.curves]
    if task not in OFFICIAL_MEANS or not any(matches_protocol(column, defaults) for column in clean):
        return []
    last_step = max((step for line in axes.lines for step in np.asarray(line.get_xdata())), default=0)
    count = max(2, 1 + int(np.searchsorted(OFFICIAL_STEPS, last_step)))
    mean = np.array(OFFICIAL_MEANS[task][:count])
    plot_band(axes, OFFICIAL_STEPS[:count], mean, OFFICIAL_STDS[task][:count], OFFICIAL_COLOR, zorder=0)
    return axes.plot(OFFICIAL_STEPS[:count], mean, color=OFFICIAL_COLOR, zorder=0)


def plot_curves(columns: list[Column], tasks: list[str]) -> Figure:
    width = min(len(tasks), 3 if len(tasks) < 10 else 5)
    height = math.ceil(len(tasks) / width)
    figure = Figure(figsize=(PANEL_INCHES[0] * max(width, 1.4), PANEL_INCHES[1] * height), layout="constrained")
    styles = assign_line_styles(columns)
    plotted: list[list[Any]] = [[] for _ in range(len(columns) + 1)]  # each column's lines, then the official ones
    for index, task in enumerate(tasks):
        axes = figure.add_subplot(height, width, index + 1)
        axes.set_title(escape_unprintable(task), parse_math=False, fontsize="medium")
        axes.set_xlabel("environment steps" if index + width >= len(tasks) else "")
        axes.set_ylabel("return" if index % width == 0 else "")
        axes.xaxis.set_major_formatter(lambda step, _: f"{step / 1e6:g}M" if step >= 1e6 else f"{step / 1000:g}k")
        axes.locator_params("x", nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
        for lines, column, style in zip(plotted, columns, styles, strict=False):
            lines += plot_column(axes, column, task, style)
        plotted[-1] += plot_official(axes, columns, task)

    labels = [*(escape_unprintable(column.label).replace("$", r"\$") for column in columns), "DreamerV3, official"]
    entries = {lines[-1]: label for lines, label in zip(plotted, labels, strict=True) if lines}
    layout: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": max(2, width)}
    figure.legend(entries.keys(), entries.values(), frameon=False, **layout)
    return figure


def save_figure(figure: Figure, output_directory: Path) -> None:
    figure.savefig(output_directory / "curves.png", dpi=150, bbox_inches="tight")
    figure.set_layout_engine("none")  # reuse the PNG's layout
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType; many venues reject the default, Type 3
        figure.savefig(output_directory / "curves.pdf", bbox_inches="tight", metadata={"CreationDate": None})
