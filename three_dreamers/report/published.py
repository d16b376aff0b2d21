"""Published returns: TaskSense's Table 2, and DreamerV3's official scores from pixels on 20 dm_control tasks.

official_scores.csv summarizes the score file of danijar/dreamerv3 at e3f0224: the mean and sample standard deviation
at each environment step, over 10 seeds (9 for finger_turn_hard, 8 for reacher_hard).
"""

import csv
from pathlib import Path

HEADER, *ROWS = csv.reader(Path(__file__).with_name("official_scores.csv").read_text().splitlines())
OFFICIAL_STEPS = [int(step) for step in HEADER[2:]]
OFFICIAL_MEANS = {task: list(map(int, values)) for task, statistic, *values in ROWS if statistic == "mean"}
OFFICIAL_STDS = {task: list(map(int, values)) for task, statistic, *values in ROWS if statistic == "std"}

TABLE_2_TASKS = ("cartpole_swingup", "cheetah_run", "hopper_hop", "walker_stand", "walker_walk", "walker_run")
TABLE_2 = {  # by script and backgrounds, in the order of TABLE_2_TASKS
    ("tasksense", "none"): (865.0, 754.9, 220.9, 977.1, 958.8, 474.0),
    ("dreamerv3", "none"): (849.2, 885.0, 265.8, 976.8, 963.0, 723.9),
    ("tasksense", "davis"): (140.3, 401.6, 1.9, 972.2, 893.8, 531.2),
    ("dreamerv3", "davis"): (124.6, 267.3, 0.7, 965.6, 737.8, 286.2),
}

SCORING_NOTES = {  # by source
    "TaskSense Table 2": "TaskSense's Table 2 is the mean of 5 seeds, over 10 evaluation episodes. It is stated for "
    "500,000 environment steps, but its DreamerV3 figures are nearer the official ones at 1,000,000, so it may count "
    "agent steps.",
    "official scores": "The official scores are the mean of 8 to 10 seeds. A seed's score is the mean of its training "
    "episodes that end within 8,000 steps or 3% of the step, whichever is wider.",
}


def get_published_returns(script: str, backgrounds: str, step: int) -> dict[str, dict[str, float]]:
    """Return the published returns by source and task, for `script` with its paper's settings at `step`."""
    sources: dict[str, dict[str, float]] = {}
    if (script, backgrounds) in TABLE_2 and step in (500_000, 1_000_000):
        sources["TaskSense Table 2"] = dict(zip(TABLE_2_TASKS, TABLE_2[script, backgrounds], strict=True))
    if (script, backgrounds) == ("dreamerv3", "none") and step in OFFICIAL_STEPS:
        sources["official scores"] = {task: means[OFFICIAL_STEPS.index(step)] for task, means in OFFICIAL_MEANS.items()}
    return sources
