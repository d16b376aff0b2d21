"""Train only a script's world model, on episodes from record.py. Flags after -- go to the script.

Replay is full from the start. Otherwise this is an ordinary run, with the recording's environment and length:
--train-ratio sets the number of updates, and logs count steps as if the episodes were being collected.
"""

import dataclasses
from pathlib import Path
from typing import Any

import tyro
from torch import Tensor

import common
from three_dreamers import commands
from three_dreamers.cli import check_unchanged, format_flags
from three_dreamers.files import hash_contents, load_tensors
from three_dreamers.parameters import freeze_modules
from three_dreamers.probes.episodes import import_world_model
from three_dreamers.training.checkpoint import Checkpoint

HASHED_ROWS = 100  # of images, which identify a recording together with its actions and rewards


@dataclasses.dataclass
class Options:
    script: tyro.conf.Positional[str]
    """a name or a path; forks work too"""
    file: tyro.conf.Positional[Path]
    """made by record.py"""


class OfflineRun(common.Run):
    """A run whose loss is the world model's alone, and whose replay holds recording["steps"] (rows, N, ...)."""

    is_offline = True

    def __init__(self, args: common.Args, agent_class: type[common.Agent], recording: dict[str, Any]) -> None:
        self.recording = recording
        super().__init__(args, type("Agent", (agent_class,), {"loss": compute_world_loss, "is_offline": True}))

    def initialize_run_dir(self, saved: Checkpoint) -> None:
        steps = self.recording.pop("steps")  # replay is about to hold a copy
        replay = self.replay
        digests = self.directory.digests
        if not self.recording.get("data", {}).items() <= digests.items():  # older recordings have no digests
            common.fail(f"--backgrounds {self.args.backgrounds} does not hold the images of the recording")
        row_count = len(steps["reward"])
        images = steps["image"][:: max(1, row_count // HASHED_ROWS)]
        digest = hash_contents(field.numpy().tobytes() for field in (images, steps["prev_action"], steps["reward"]))
        if saved and digests.get("recording") != digest:
            common.fail(f"--run-dir {self.run_dir} holds a run on other episodes")
        digests["recording"] = digest
        if steps["image"].shape[1:] != replay.data["image"].shape[1:]:
            common.fail(f"the recording's images do not fit; record with --script {self.directory.script.stem}")
        if missing := ", ".join(sorted(set(replay.step_fields) - steps.keys())):
            common.fail(f"the recording has no {missing}; record with --script {self.directory.script.stem}")
        if not replay.row_count:
            row_count = min(row_count, replay.capacity)  # record.py extends a short recording to fill its own batch
            for name, field in replay.data.items():
                field[:row_count] = steps[name][:row_count] if name in steps else 0  # updates refresh the states
            replay.set_row_range(0, row_count)
            replay.online_cursor.fill_(row_count // replay.window * replay.envs)  # the online queue is empty
        super().initialize_run_dir(saved)


def compute_world_loss(agent: common.Agent, batch: common.Batch) -> tuple[Tensor, common.Terms, common.Terms]:
    with freeze_modules(agent, agent.world_loss_spares):
        return agent.world_loss(batch)


def main() -> None:
    options, flags = commands.read_options_and_flags(Options, __doc__, limits={})
    script = import_world_model(options.script)
    recording = load_tensors(options.file.expanduser())
    if not isinstance(recording, dict) or not recording.keys() >= {"settings", "steps"}:
        common.fail(f"{options.file} was not made by record.py")
    implied = {"image_size": recording["steps"]["image"].shape[-2], "distraction": "none"}
    settings = implied | {"env_kwargs": (), "atari_protocol": "registered"} | recording["settings"]
    defaults = settings | dict.fromkeys(("eval_every", "save_every"), settings["total_timesteps"])
    defaults |= {"eval_episodes": 1, "workers": 0}  # the actor stays untrained, so evaluation is for the videos
    args = common.parse(script.Args, [*format_flags(defaults), *flags])
    has_images = not {args.backgrounds, settings["backgrounds"]} & {"none", "synthetic"}
    check_unchanged(args, settings, ["backgrounds"] if has_images else [], options.file)  # those are compared by digest
    if not args.learning_starts_rows <= len(recording["steps"]["reward"]) <= args.buffer_size // args.num_envs:
        common.fail(f"{options.file} is too short for this batch, or too long for --buffer-size")

    with OfflineRun(args, script.Agent, recording) as run:
        while not run.finished:
            run.progress.learning_steps += 1
            run.progress.step += args.action_repeat
            run.bar.update(args.action_repeat)
            for _ in range(run.updates_due()):
                run.update()
            run.evaluate()
            run.log_and_save()
