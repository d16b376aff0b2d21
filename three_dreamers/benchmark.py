"""Time each part of training. Flags after -- go to every script, as in: benchmark.py --parts update -- --size 1m"""

import contextlib
import dataclasses
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch.utils.flop_counter import FlopCounterMode

import common
from three_dreamers import commands
from three_dreamers.hardware import describe_device, select_device, select_dtype
from three_dreamers.probes import episodes
from three_dreamers.training.checkpoint import build_agent
from three_dreamers.training.memory_limits import allocate_replay, get_replay_bytes

Part = Literal["calls", "update", "envs", "replay", "run"]

MODES = {"eager": ["--no-compile", "--no-capture"], "compiled": ["--no-capture"], "captured": []}
EPISODE_END_PROBABILITY = 0.002  # of a random step


@dataclasses.dataclass
class Options:
    scripts: tuple[str, ...] = commands.SCRIPTS
    """names or paths; forks work too"""
    parts: tuple[Part, ...] = get_args(Part)
    """calls counts an update's kernels; update includes acting and start-up; run is a short real run with evaluation"""
    modes: tuple[Literal["eager", "compiled", "captured"], ...] = ("eager", "compiled", "captured")
    """captured is skipped on a CPU"""
    seconds: float = 5.0
    """minimum duration of each measurement"""
    cold: bool = False
    """also time the first update with an empty compiler cache"""
    discrete: bool = False
    """9 discrete actions instead of the environment's"""


def measure_ms(call: Callable[[], Any], device: torch.device, seconds: float) -> float:
    """Return the median time of at least three synchronized calls, after three warm-up calls."""
    times: list[float] = []
    while len(times) < 6 or sum(times[3:]) < seconds:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[3:])


def make_random_step(args: common.Args, actions: common.Actions, extras: common.Terms) -> common.Obs:
    count = args.num_envs
    image = torch.randint(256, (count, args.image_size, args.image_size, 3), dtype=torch.uint8)
    is_first, is_last, is_terminal = torch.rand(3, count) < EPISODE_END_PROBABILITY
    action = episodes.sample_random_action(count, actions)
    return common.Obs(image, torch.rand(count), action, is_first, is_last, is_terminal, extras=extras)


def make_full_replay(args: common.Args, agent: common.Agent, extras: common.Terms, steps: int) -> common.Replay:
    buffer_size = max(steps, args.learning_starts_rows * args.num_envs)
    args = dataclasses.replace(args, buffer_size=buffer_size, total_timesteps=2**40)
    observations = [make_random_step(args, agent.actions, extras) for _ in range(50)]
    policy = common.Policy(agent, args.num_envs, capture=False)
    policy(observations[0])
    replay = allocate_replay(agent.replay_class, args, agent, observations[0], policy.state)
    for row in range(replay.capacity):
        replay.add(observations[row % len(observations)], policy.state)
    return replay


def make_learner(
    script: str, flags: list[str], discrete: bool = False, steps: int = 4096, dtype: torch.dtype | None = None
) -> common.Learner:
    """Return a learner on random images, with the actions and the extras of the script's environment."""
    module = commands.import_script(script)
    args = common.parse(module.Args, flags)
    with contextlib.closing(common.Envs(dataclasses.replace(args, workers=1))) as envs:
        example = envs.receive().extras
    actions = common.Actions(9, discrete=True) if discrete else envs.actions
    shapes = {name: tuple(extra.shape[1:]) for name, extra in example.items()}
    device = select_device(args.device)
    agent = build_agent(module.Agent, args, actions, shapes, dtype or select_dtype(device, args.amp)).to(device)
    extras = {name: extra.repeat_interleave(args.num_envs, 0) for name, extra in example.items()}
    return common.Learner(agent, make_full_replay(args, agent, extras, steps), args)


def count_update_calls(script: str, flags: list[str], options: Options) -> dict[str, float]:
    """Count in a GPU's precision, whatever the device."""
    from three_dreamers.call_count import count_calls  # it imports the compiler, which takes seconds

    args = common.parse(commands.import_script(script).Args, flags)
    dtype = torch.bfloat16 if args.amp else torch.float32
    return count_calls(make_learner(script, flags, options.discrete, dtype=dtype))


def time_update(script: str, flags: list[str], options: Options, cache: str | None) -> dict[str, float]:
    if cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
    learner = make_learner(script, flags, options.discrete)
    device = learner.device
    start = time.perf_counter()
    learner.update()
    learner.metrics.check_finite()
    row = {"first update s": time.perf_counter() - start}
    row["update ms"] = measure_ms(learner.update, device, options.seconds)
    host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else host_peak
    row["peak GB"] = (peak - get_replay_bytes(learner.replay) * learner.replay_on_device) / 1e9

    policy = common.Policy(learner.agent, learner.replay.envs, learner.args.capture)
    obs = common.Obs.from_fields({name: learner.replay.data[name][0].cpu() for name in learner.replay.step_fields})
    row["act ms"] = measure_ms(lambda: policy(obs), device, options.seconds / 5)
    batch, _ = learner.replay.sample()
    with FlopCounterMode(display=False) as counter:
        learner.run_update(batch.map(lambda field: field.to(device)).fields())
    return row | {"GFLOP/s": counter.get_total_flops() / row["update ms"] / 1e6}


def time_envs(args: common.Args, options: Options) -> None:
    """Time the clean task, and then the distraction that args specifies, by default synthetic backgrounds."""
    clean = dataclasses.replace(args, backgrounds="none", distraction="none")
    distracted = dataclasses.replace(args, backgrounds="synthetic") if args == clean else args
    for variant in (clean, distracted) if args.suite == "dm_control" else (clean,):
        envs = common.Envs(variant, args.num_envs)
        with contextlib.closing(episodes.roll_out(envs, None, sys.maxsize)) as steps:
            ms = measure_ms(steps.__next__, torch.device("cpu"), options.seconds)
        label = f"{args.env_id} x{args.num_envs}, backgrounds {variant.backgrounds}, distraction {variant.distraction}"
        print_row(label, {"frames/s": 1000 * args.num_envs / ms})


def time_replay(script: str, flags: list[str], steps: int, options: Options) -> None:
    learner = make_learner(script, flags, steps=steps)
    replay = learner.replay
    batch, slots = replay.sample()
    states = batch.start[:, None].repeat(1, slots.shape[1], 1)
    row = {"sample ms": measure_ms(replay.sample, learner.device, options.seconds / 5)}
    row["write back ms"] = measure_ms(lambda: replay.write_back(slots, states), learner.device, options.seconds / 5)
    row["kB/step"] = get_replay_bytes(replay) / replay.capacity / replay.envs / 1e3
    print_row(f"replay of {steps:,} steps", row)


def time_run(script: str, flags: list[str], args: common.Args, device: torch.device) -> dict[str, float]:
    """Return the steady-state steps per second: over two evaluation intervals on a GPU, a few updates on a CPU."""
    per_update = args.batch_size * args.batch_length / args.train_ratio * args.action_repeat
    per_iteration = args.num_envs * args.action_repeat
    span = max(per_iteration, int(8 * per_update))
    start = args.learning_starts_rows * per_iteration + span
    if device.type == "cuda":
        span = 2 * args.eval_every
        start = args.eval_every
    with tempfile.TemporaryDirectory() as run_dir:
        flags = [*flags, "--run-dir", run_dir, "--total-timesteps", str(start + span)]
        flags += [] if device.type == "cuda" else ["--eval-episodes", "1", "--log-every", str(per_iteration)]
        result = subprocess.run([sys.executable, str(commands.find_script(script)), *flags], capture_output=True)
        if result.returncode:
            sys.exit(result.stderr.decode())
        rows = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
    first, *_, last = (row for row in rows if row["step"] >= start and "time/seconds" in row)
    return {"steps/s": (last["step"] - first["step"]) / (last["time/seconds"] - first["time/seconds"])}


def call_in_new_process(function: Callable[..., dict[str, float]], *args: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def print_row(label: str, row: dict[str, float]) -> None:
    cells = [f"{name} {value:,.{2 if value < 100 and value % 1 else 0}f} " for name, value in row.items()]
    print(f"{label:<44}", *cells, flush=True)


def main() -> None:
    options, flags = commands.read_options_and_flags(Options, __doc__, limits={"seconds": (0.001, 600)})
    if not options.scripts:
        common.fail("--scripts needs at least one script")
    args = common.parse(commands.import_script(options.scripts[0]).Args, flags)
    device = select_device(args.device)
    modes = [mode for mode in options.modes if mode != "captured" or device.type == "cuda"]
    if not modes:
        common.fail(f"--modes needs a mode that runs on {device}, such as eager")
    dtype = select_dtype(device, args.amp)
    matrix_size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(matrix_size, matrix_size, dtype=dtype, device=device)
    rate = 2 * matrix_size**3 / measure_ms(lambda: matrix @ matrix, device, 0.5) / 1e6
    print_row(f"{describe_device(device)}, {dtype}, torch {torch.__version__}", {"matrix product GFLOP/s": rate})
    for script in options.scripts if "calls" in options.parts else ():
        print_row(f"{script}, calls in an update", call_in_new_process(count_update_calls, script, flags, options))
    for script in options.scripts if "update" in options.parts else ():
        for mode in modes:
            with tempfile.TemporaryDirectory() as cache:
                for label in (", cold", ", warm") if options.cold and mode == modes[-1] else ("",):
                    row = call_in_new_process(time_update, script, flags + MODES[mode], options, label and cache)
                    print_row(f"{script}, {mode}{label}", row)
    if "envs" in options.parts:
        time_envs(args, options)
    for steps in (10_000, 500_000) if "replay" in options.parts else ():
        time_replay(options.scripts[0], flags, steps, options)
    for script in options.scripts if "run" in options.parts else ():
        print_row(f"{script}, {modes[-1]}, whole run", time_run(script, flags + MODES[modes[-1]], args, device))
