"""Turns a tree of run directories into a table (Markdown, CSV and LaTeX) and learning curves (PNG and PDF)."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import tyro

from three_dreamers.commands import read_options
from three_dreamers.console import fail
from three_dreamers.report import compare, curves, tables
from three_dreamers.report.aggregate import AGGREGATE_ROWS, compute_cells
from three_dreamers.report.columns import Column, load_columns
from three_dreamers.report.labels import name_columns
from three_dreamers.report.load_runs import Score
from three_dreamers.report.published import SCORING_NOTES, TABLE_2_TASKS

UNTRAINED_NOTE = "had made no update by the scored step, so its score is that of its initial parameters."
COMPARISON_CAPTION = (
    "The difference of mean scores from {}, and the probability of improvement over it, averaged over the tasks that "
    "both have. Brackets are 95% percentile bootstrap intervals over seeds."
)
LIMITS = {"at": (1, 10**12), "window": (0, 10**12)}


@dataclasses.dataclass
class Options:
    directory: tyro.conf.Positional[Path]
    """searched recursively for run directories"""
    at: int | None = None
    """the environment step at which to score each run; by default its --total-timesteps"""
    window: int = 0
    """also average the evaluations within this many environment steps before that step"""
    ignore: tuple[str, ...] = ()
    """settings whose differences do not split a column, such as source or precision"""
    score: tuple[Score, ...] = ("training",)
    """the evaluations to read: those during training, those on --eval-backgrounds, or those of --eval-only"""
    rename: tuple[str, ...] = ()
    """new column labels, each as "LABEL=NEW\""""
    baseline: str | None = None
    """a column's label or script; each other column's difference from it and probability of improvement are added"""
    out: Path | None = None
    """the output directory; by default report/ in the searched directory"""


def describe_scoring(columns: list[Column], window: int) -> str:
    steps = " or ".join(f"{step:,}" for step in sorted({column.settings["steps"] for column in columns}))
    score = f"the mean of the evaluations in the {window:,} steps up to" if window else "the evaluation at"
    cells = "mean ± sample standard deviation (number of seeds)"
    return f"A run's score is {score} environment step {steps}. Cells are {cells}."


def format_notes(notes: Iterable[tuple[Path, str]], root: Path) -> str:
    return "\n".join(f"- {tables.format_code_span(str(path.relative_to(root)))} {note}" for path, note in notes)


def main() -> None:
    options = read_options(Options, __doc__, LIMITS)
    root = options.directory.expanduser()
    columns, exclusions = load_columns(root, options.at, options.ignore, tuple(dict.fromkeys(options.score)))
    excluded = format_notes(exclusions, root)
    if not columns:
        fail(f"found no runs to tabulate in {root}\n{excluded}".strip())
    name_columns(columns, options.rename)
    all_tasks = {task for column in columns for task in column.curves}
    tasks = [task for task in TABLE_2_TASKS if task in all_tasks] + sorted(all_tasks - set(TABLE_2_TASKS))
    cells = compute_cells(columns, tasks, options.window)

    scoring = describe_scoring(columns, options.window)
    keys = {cell["column"] for cell in cells}
    notes = [note for source, note in SCORING_NOTES.items() if any(key.endswith(f"({source})") for key in keys)]
    legend = [f"- {tables.escape_markdown(column.label)}: {tables.format_code_span(column.key)}" for column in columns]
    table = tables.Table(cells, tasks, AGGREGATE_ROWS)
    latex = tables.format_latex(table, " ".join([scoring, *notes]))
    paragraphs = [scoring, tables.format_markdown(table), "\n".join(legend), *notes]
    if options.baseline is not None:
        baseline = compare.find_baseline(columns, options.baseline)
        comparisons = compare.compare_columns(columns, baseline, tasks, options.window)
        if not comparisons:
            fail(f'--baseline "{options.baseline}" has no finished task in common with another column')
        table = tables.Table(comparisons, tasks, (compare.IMPROVEMENT_ROW,))
        caption = COMPARISON_CAPTION.format(baseline.label)
        latex += tables.format_latex(table, caption)
        paragraphs += [tables.escape_markdown(caption), tables.format_markdown(table)]
        cells = cells + comparisons
    if untrained := {run.path: UNTRAINED_NOTE for column in columns for run in column.untrained}:
        paragraphs += ["Untrained:", format_notes(untrained.items(), root)]
    if excluded:
        paragraphs += ["Excluded:", excluded]
    markdown = "\n\n".join(paragraphs) + "\n"

    out = (options.out or root / "report").expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / "table.md").write_text(markdown, "utf-8")
        (out / "table.tex").write_text(latex, "utf-8")
        tables.write_csv(out / "table.csv", cells)
        compare.write_scores(out / "scores.json", columns, tasks, options.window)
        curves.save_figure(curves.plot_curves(columns, tasks), out)
    except OSError as error:
        fail(f"can't write to {out} ({error.strerror}); pass another directory with --out")
    print(f"{markdown}\nWrote table.md, table.csv, table.tex, scores.json, curves.png and curves.pdf to {out}")
