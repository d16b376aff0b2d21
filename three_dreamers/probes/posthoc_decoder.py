"""NE-Dreamer's diagnostic, for a run of any script: trains a decoder on frozen states, and saves its output."""

import dataclasses
from pathlib import Path

import torch
import tyro
from torch import Tensor

import common
from three_dreamers.commands import read_options
from three_dreamers.console import make_progress_bar
from three_dreamers.hardware import select_device
from three_dreamers.probes.episodes import check_rollout_memory, collect_states, load_run, replace_backgrounds
from three_dreamers.video import save_video

BATCH_SIZE = 64  # frames
CONTEXT_FRAMES = 5  # of each episode, in the third row
LIMITS = {"envs": (1, 256), "steps": (1, 5000), "updates": (1, 1_000_000), "stride": (1, 5000)}


@dataclasses.dataclass
class Options:
    run_dir: tyro.conf.Positional[Path]
    """the output goes to its posthoc/ directory; nothing else in it changes"""
    envs: int = 8
    """environments recorded for training the decoder; one more is held out for the video"""
    steps: int = 500
    """agent steps recorded in each"""
    updates: int = 2000
    """decoder updates, of 64 frames each"""
    stride: int = 4
    """agent steps between the columns of the still image"""
    backgrounds: str | None = None
    """replaces the run's backgrounds: none, davis, synthetic or a directory"""
    device: str = "auto"
    """cpu, cuda or cuda:<index>"""


def train_decoder(decoder: common.Decoder, states: Tensor, images: Tensor, updates: int) -> None:
    optimizer = common.LaProp(decoder, 1e-3, warmup=50)
    for _ in make_progress_bar(range(updates), desc="decoder"):
        index = torch.randint(len(states), (BATCH_SIZE,))
        optimizer.compute_gradients(common.image_loss(decoder(states[index]), images[index] / 255).mean())
        optimizer.step()


def decode_in_batches(decoder: common.Decoder, features: Tensor) -> Tensor:
    return torch.cat([decoder(batch) for batch in features.split(BATCH_SIZE)])


def predict_open_loop(agent: common.Agent, obs: common.Obs, states: Tensor) -> Tensor:
    """Return `states` (T, S) with those after each episode's first CONTEXT_FRAMES predicted from actions alone."""
    predicted: list[Tensor] = []
    age = 0
    for t, state in enumerate(states[:, None]):
        age = 0 if obs.is_first[t] else age + 1
        predicted.append(state if age < CONTEXT_FRAMES else agent.rssm.imagine(predicted[-1], obs.prev_action[t, None]))
    return torch.cat(predicted)


def main() -> None:
    options = read_options(Options, __doc__, LIMITS)
    device = select_device(options.device)
    agent, args = load_run(options.run_dir)
    if not args.uses_pixels:
        common.fail(f"{options.run_dir} was trained without images, so there are none to decode")
    args = replace_backgrounds(args, options.backgrounds)
    step_count = (options.envs + 1) * options.steps
    check_rollout_memory(args, step_count, f"--envs {options.envs} with --steps {options.steps}")
    torch.manual_seed(args.seed)
    obs, states = collect_states(agent.to(device), args, options.envs + 1, options.steps)
    states = states.to(device)
    images = obs.image[1:].flatten(0, 1).to(device)
    decoder = common.Decoder(agent.size).to(device)
    get_features = agent.rssm.get_features
    train_decoder(decoder, get_features(states[1:]).flatten(0, 1), images, options.updates)

    with torch.no_grad():
        held_out = obs.map(lambda field: field[0].to(device))
        target = held_out.image / 255
        decoded = decode_in_batches(decoder, get_features(states[0]))
        mean_frame = images.sum(0) / 255 / len(images)
        errors = [common.image_loss(prediction, target).mean() for prediction in (decoded, mean_frame)]
        print("held-out squared error per frame: {:.1f}; always predicting the mean frame: {:.1f}".format(*errors))
        open_loop = decode_in_batches(decoder, get_features(predict_open_loop(agent, held_out, states[0])))
    panels = {"frame": target, "decoded state": decoded, f"{CONTEXT_FRAMES} frames seen": open_loop}
    gif = save_video(options.run_dir.expanduser() / "posthoc", "states", panels, options.stride)
    print(gif, gif.with_suffix(".png"), sep="\n")
