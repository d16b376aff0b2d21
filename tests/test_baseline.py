"""The report's comparison with --baseline, and its export of each seed's score."""

import itertools
import json

import numpy as np
import pytest

import dreamerv3
import tasksense
from report_helpers import read_markdown, run_report, write_run
from three_dreamers.console import UserError

SCORES = {  # by script and task, for seeds 1, 2, ...
    dreamerv3: {"gym/A": [10, 30, 50, 20, 45], "gym/B": [500, 620, 580, 700, 610], "gym/C": [0, 0, 1, 0, 2]},
    tasksense: {"gym/A": [40, 30, 70, 65], "gym/B": [640, 550, 720, 690], "gym/C": [0, 3, 1, 0]},
}


@pytest.fixture
def root(tmp_path):
    for script, tasks in SCORES.items():
        for task, scores in tasks.items():
            for seed, score in enumerate(scores, 1):
                run_dir = tmp_path / script.__name__ / task / str(9 - seed)  # read in the reverse order of the seeds
                write_run(run_dir, {490_000: 0, 500_000: score}, script, env_id=task, seed=seed)
    return tmp_path


def read_estimate(cells, row):
    return [float(cells["tasksense versus dreamerv3", row][field]) for field in ("return", "low", "high")]


def test_the_probability_of_improvement_and_the_iqm_agree_with_rliable(root):
    """The expected values are those of rliable 1.2.0's get_interval_estimates on scores.json."""
    cells = run_report(root, "--baseline", "DreamerV3")
    probability, *interval = read_estimate(cells, "P(improvement)")
    assert probability == pytest.approx(0.6833333)
    assert interval == pytest.approx([0.4667, 0.8667], abs=0.015)
    assert float(cells["tasksense", "IQM [95% interval]"]["return"]) == pytest.approx(126.33333)


def test_the_interval_of_a_difference_is_that_of_all_possible_resamples(root):
    means = [
        np.mean(list(itertools.product(SCORES[script]["gym/A"], repeat=len(SCORES[script]["gym/A"]))), axis=1)
        for script in (tasksense, dreamerv3)
    ]
    expected = np.percentile(np.subtract.outer(*means), [2.5, 97.5])
    difference, low, high = read_estimate(run_report(root, "--baseline", "dreamerv3"), "gym/A")
    assert difference == 51.25 - 31
    assert [low, high] == pytest.approx(expected, abs=1)
    assert f"| gym/A | 20.2 [{low:.1f}, {high:.1f}] |" in read_markdown(root)
    assert (root / "report/table.tex").read_text().count(r"\begin{table}") == 2
    assert read_estimate(run_report(root, "--baseline", "dreamerv3", "--window", 10_000), "gym/A")[0] == difference / 2


def test_scores_are_exported_by_seed_and_as_a_matrix_if_they_form_one(root):
    write_run(root / "extra", {500_000: 7}, env_id="gym/A", seed=9)
    run_report(root)
    exported = json.loads((root / "report/scores.json").read_text())
    assert exported["tasks"] == ["gym/A", "gym/B", "gym/C"]
    assert exported["scores"] == {"TaskSense": np.transpose(list(SCORES[tasksense].values())).tolist()}
    assert exported["by_seed"]["DreamerV3"]["gym/A"] == {"1": 10, "2": 30, "3": 50, "4": 20, "5": 45, "9": 7}


def test_only_shared_tasks_are_compared_and_one_seed_gives_no_interval(root):
    write_run(root / "one", {500_000: 30}, tasksense, env_id="gym/A", tau=0.5)
    write_run(root / "unfinished", {10: 1}, tasksense, env_id="gym/B", tau=0.5)
    cells = run_report(root, "--rename", "DreamerV3=<b>{x}", "--baseline", "<b>{x}")
    compared = {row: cell for (key, row), cell in cells.items() if key == "tasksense tau=0.5 versus dreamerv3"}
    assert {row: (float(cell["return"]), cell["low"]) for row, cell in compared.items()} == {
        "gym/A": (-1, ""),
        "P(improvement)": (0.5, ""),
    }
    assert r"mean scores from \<b\>{x}, and" in read_markdown(root)


def test_a_baseline_must_name_one_column_that_can_be_compared(root):
    with pytest.raises(UserError, match='--baseline "Dreamer" must name one column; the labels are "DreamerV3", "T'):
        run_report(root, "--baseline", "Dreamer")
    with pytest.raises(UserError, match="has no finished task in common with another column"):
        run_report(root / "tasksense", "--baseline", "TaskSense")
