"""Synthetic run directories for the report's tests, and readers of its output."""

import csv
import json
from unittest import mock

import dreamerv3
from helpers import run_main
from three_dreamers.report import cli, curves
from three_dreamers.report.columns import load_columns
from three_dreamers.report.labels import name_columns


def write_run(run_dir, returns, script=dreamerv3, source="", **settings):
    """Write a format 1 run with the evaluation `returns` by step, and a partially written last line."""
    (run_dir / "source").mkdir(parents=True)
    config = {"format": 1, "script": script.__name__, **vars(script.Args(**settings))}
    (run_dir / "config.json").write_text(json.dumps(config))
    (run_dir / "source/script.py").write_text(source)
    lines = [json.dumps({"step": step, "eval/return": value}) + "\n" for step, value in returns.items()]
    (run_dir / "metrics.jsonl").write_text("".join(lines) + '{"step": 990000, "eval/return": 1')


def update_config(run_dir, **changes):
    config = json.loads((run_dir / "config.json").read_text())
    (run_dir / "config.json").write_text(json.dumps(config | changes))


def write_history(run_dir, *starts):
    defaults = {"step": 0, "precision": "bfloat16", "source": "source", "data": {}}
    update_config(run_dir, format=2, history=[defaults | start for start in starts])


def prepend_metrics(run_dir, row):
    path = run_dir / "metrics.jsonl"
    path.write_text(json.dumps(row) + "\n" + path.read_text())


def write_eval_record(run_dir, name, returns, step=500_000, metadata=None, **changes):
    settings = {key: vars(dreamerv3.Args())[key] for key in ("distraction", "distractors", "dynamic", "render_quality")}
    settings |= {"backgrounds": "davis:val", "seed": 1} | changes
    (run_dir / "eval").mkdir(exist_ok=True)
    record = {"step": step, "returns": returns, "settings": settings, "data": {}} | (metadata or {})
    (run_dir / f"eval/score-{name}.json").write_text(json.dumps(record))


def run_report(root, *flags):
    """Return the rows of table.csv by (column, row). The figure is plotted but not saved, which is the slow step."""
    with mock.patch.object(curves, "save_figure"):
        run_main(cli, root, *flags)
    with open(root / "report/table.csv") as file:
        return {(row["column"], row["row"]): row for row in csv.DictReader(file)}


def read_markdown(root):
    return (root / "report/table.md").read_text()


def plot_runs(root, at=None):
    columns, _ = load_columns(root, at)
    name_columns(columns)
    return curves.plot_curves(columns, sorted({task for column in columns for task in column.curves}))


def get_labels(cells):
    return list(dict.fromkeys(cell["label"] for cell in cells.values() if "published" not in cell["label"]))


def get_returns(cells):
    """Return the sorted measured returns on cheetah_run."""
    measured = [cell for (key, row), cell in cells.items() if row == "cheetah_run" and "published" not in key]
    return sorted(float(cell["return"]) for cell in measured if cell["return"])
