"""Renders TaskSense's Figure 2: for each run, a frame, the attention over it, and the most attended cells."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import torch
import tyro
from torch import Tensor

import common
from three_dreamers.args import DMC_EPISODE_LENGTH
from three_dreamers.commands import read_options
from three_dreamers.probes.episodes import collect_states, get_episode_length, load_run, replace_backgrounds
from three_dreamers.video import make_image_grid, to_image

PANELS = ("frame", "attention", "top 5%", "top 10%")
PANEL_HEIGHT = 256  # pixels
ABLATIONS = ("inverse_dynamics", "stochastic_attention", "attended_reconstruction")
LIMITS = {"step": (0, DMC_EPISODE_LENGTH)}


@dataclasses.dataclass
class Options:
    run_dirs: tyro.conf.Positional[list[Path]]
    """a row each; the paper's are clean frames, backgrounds, and backgrounds with --no-inverse-dynamics"""
    labels: tuple[str, ...] = ()
    """one for each row; by default they list the runs' settings"""
    step: int = 50
    """the agent step to show, of a new episode"""
    backgrounds: str | None = None
    """replaces the backgrounds of the runs that have them"""
    out: Path = Path("figure2.png")
    """the output PNG file"""


def describe_run(args: common.Args) -> str:
    condition = "clean" if args.backgrounds == args.distraction == "none" else "distracting"
    return "\n".join([condition, *(f"no {name.replace('_', ' ')}" for name in ABLATIONS if not getattr(args, name))])


def render_panels(agent: common.Agent, args: common.Args, step: int) -> list[Tensor]:
    if not 0 <= step <= get_episode_length(args):
        common.fail(f"--step must be from 0 to {get_episode_length(args)}, not {step}")
    torch.manual_seed(args.seed)
    obs, states = collect_states(agent, args, count=1, steps=step + 1)
    videos = agent.pictures(obs.map(lambda field: field[0]), states[0]).get("attention")
    if not isinstance(videos, Mapping) or not videos.keys() >= set(PANELS):
        common.fail(f"expected TaskSense runs, whose attention video has the panels {', '.join(PANELS)}")
    return [videos[name][-1] for name in PANELS]


def main() -> None:
    options = read_options(Options, __doc__, LIMITS)
    out = options.out.expanduser()
    if not options.run_dirs or len(options.labels) not in (0, len(options.run_dirs)):
        common.fail("expected at least one run, and --labels needs one label for each")
    if out.suffix.lower() != ".png" or not out.parent.is_dir():
        common.fail(f"--out {out} must be a .png file in an existing directory")
    runs = []
    for agent, args in map(load_run, options.run_dirs):
        runs.append((agent, replace_backgrounds(args, None if args.backgrounds == "none" else options.backgrounds)))
    rows = [[to_image(panel, PANEL_HEIGHT) for panel in render_panels(*run, options.step)] for run in runs]
    make_image_grid(rows, PANELS, options.labels or [describe_run(args) for _, args in runs]).save(out)
    print(out)
