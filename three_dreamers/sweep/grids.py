"""The papers' experiments, for --grid."""

from typing import NamedTuple

from three_dreamers.report.published import OFFICIAL_MEANS, TABLE_2_TASKS


class Grid(NamedTuple):
    scripts: tuple[str, ...]
    env_ids: tuple[str, ...]
    variants: tuple[str, ...] = ("default",)
    flags: tuple[str, ...] = ()
    paired: bool = False  # runs default both clean and with the distraction flags, by default --backgrounds davis


DMC_TASKS = tuple(OFFICIAL_MEANS)
LEVELS = ("collect_good_objects_train", "exploit_deferred_effects_train", "select_nonmatching_object", "watermaze")
ROOMS = tuple(f"dmlab/rooms_{level}" for level in LEVELS)
STEPS_1M = ("--total-timesteps", "1000000")
DAVIS = ("--backgrounds", "davis")
R2_DREAMER = "no-transformer no-next-step ne-scale=0.05"
TASKSENSE_ABLATIONS = ("default", "no-inverse-dynamics", "no-stochastic-attention", "no-attended-reconstruction")

GRIDS = {
    "tasksense-table2": [Grid(("tasksense", "dreamerv3"), TABLE_2_TASKS, flags=STEPS_1M, paired=True)],
    "tasksense-figure3": [Grid(("tasksense",), ("walker_walk", "cheetah_run"), TASKSENSE_ABLATIONS, DAVIS)],
    "ne-dmc": [
        Grid(("ne_dreamer",), DMC_TASKS, ("default", R2_DREAMER)),
        Grid(("dreamerv3",), DMC_TASKS, ("default", "rec-scale=0"), STEPS_1M),
        Grid(("dreamerpro", "drqv2"), DMC_TASKS),
    ],
    "ne-rooms": [
        Grid(("ne_dreamer",), ROOMS, ("default", R2_DREAMER)),
        Grid(("dreamerv3",), ROOMS, ("default", "rec-scale=0")),
        Grid(("dreamerpro",), ROOMS),
    ],
    "ne-ablations": [Grid(("ne_dreamer",), ROOMS, ("default", "no-transformer", "no-next-step", "no-projector"))],
}
