"""Trains a script's world model alone, on episodes from record.py. Flags after -- go to the script.

Replay is full from the start. Otherwise this is an ordinary run, with the recording's environment and budget:
--train-ratio sets the number of updates, and logs count steps as if the episodes were being played.
"""

import dataclasses
from pathlib import Path
from typing import Any

import project
import tyro

import common


@dataclasses.dataclass
class Options:
    script: tyro.conf.Positional[str]
    """a name or a path; forks work too"""
    file: tyro.conf.Positional[Path]
    """made by record.py"""


class Run(common.Run):
    """A run whose loss is the world model's alone, on a recording of so many rows."""

    def __init__(self, args: common.Args, agent: type[common.Agent], rows: int) -> None:
        self.rows = rows
        super().__init__(args, type("WorldModel", (agent,), {"loss": agent.world_loss}))

    def claim(self) -> dict[str, Any]:
        saved = super().claim()
        if saved and saved["replay"]["rows"] not in (0, self.rows):
            common.fail(f"--run-dir {self.folder} holds a run on other episodes")
        return saved

    def resume_hint(self) -> str:
        return f"To resume, repeat the command with --run-dir {self.folder}"


def fill(replay: common.Replay, steps: common.Terms) -> None:
    """Stored states start at zero, until updates refresh them."""
    rows = len(steps["reward"])
    for name, field in replay.data.items():
        field[:rows] = steps.get(name, 0)
    replay.hold(0, rows)
    replay.served.fill_(rows // replay.window * replay.envs)  # no window is fresh


def main() -> None:
    own, flags = project.split_flags()
    options = tyro.cli(Options, args=own, description=__doc__)
    script, recording = project.import_script(options.script), common.read_tensors(options.file.expanduser())
    if not isinstance(recording, dict) or recording.keys() != {"settings", "steps"}:
        common.fail(f"{options.file} was not made by record.py")
    settings, steps = recording["settings"], recording["steps"]
    defaults = settings | dict.fromkeys(("eval_every", "save_every"), settings["total_timesteps"])
    defaults |= {"eval_episodes": 1, "workers": 0}  # the actor stays untrained, so evaluation is for the pictures
    args = common.parse(script.Args, [f"{common.flag(name)}={value}" for name, value in defaults.items()] + flags)
    common.check_unchanged(args, settings, set(), options.file, "recording")
    if not args.first_rows <= len(steps["reward"]) <= args.replay_rows:
        common.fail(f"{options.file} is too short for this batch, or too long for --buffer-size")

    with Run(args, script.Agent, len(steps["reward"])) as run:
        if not run.replay.rows:
            fill(run.replay, steps)
        del recording, steps
        while not run.finished:
            run.progress.learning_steps += 1
            run.progress.step += args.action_repeat
            run.bar.update(args.action_repeat)
            for _ in range(run.updates_due()):
                run.update()
            run.evaluate()
            run.log_and_save()


if __name__ == "__main__":
    main()
