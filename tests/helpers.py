"""Shared by the tests: small agents, random data, and functions that start runs and read their output."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import common
import dreamerv3
import ne_dreamer
import tasksense

ROOT = Path(__file__).parents[1]
SCRIPTS = [dreamerv3, tasksense, ne_dreamer]
VARIANTS = [*((script, {}) for script in SCRIPTS), (tasksense, {"focus": True})]
CONTINUOUS, DISCRETE = common.Actions(3, False), common.Actions(5, True)
SMALL_IMAGE_FLAGS = "--image-size", 32  # shortens a run whose test does not depend on the image size
common.SIZES["tiny"] = common.Size(deter=32, hidden=12, classes=4, depth=4, units=8)


def make_tiny_args(script, **settings):
    defaults = dict(size="tiny", batch_size=2, batch_length=6, num_envs=2, buffer_size=200, compile=False, amp=False)
    return script.Args(**defaults | settings)


def make_tiny_agent(script, actions=CONTINUOUS, **settings):
    """Return an agent with perturbed parameters, so that zero-initialized heads pass gradients too."""
    torch.manual_seed(0)
    agent = script.Agent(make_tiny_args(script, **settings), actions)
    with torch.no_grad():
        for param in agent.parameters():
            param += 0.02 * torch.randn_like(param)
        for head in (agent.reward, agent.critic, agent.slow_critic):
            head.mlp[-1].bias -= (
                torch.arange(common.BINS) - 127
            ).abs() / 2  # otherwise the outer bins dominate the mean
    return agent


def make_random_batch(agent, batch_size=2, length=6):
    """Sequence 0 resets at step 3, after a time limit; sequence 1 at step 4, after a terminal step."""
    torch.manual_seed(1)
    is_first = torch.zeros(batch_size, length, dtype=torch.bool)
    is_first[0, 3] = is_first[1, 4] = True
    is_last = is_first.roll(-1, 1)
    action = 1.5 * torch.randn(batch_size, length, agent.actions.width)
    return common.Batch(
        image=torch.randint(256, (batch_size, length, agent.size.image, agent.size.image, 3), dtype=torch.uint8),
        reward=torch.randn(batch_size, length),
        prev_action=common.sample_onehot(action.softmax(-1)) if agent.actions.discrete else action,
        is_first=is_first,
        is_last=is_last,
        is_terminal=is_last & (torch.arange(batch_size) == 1)[:, None],
        start=make_random_states(agent.size, batch_size),
    )


def make_random_states(size, count):
    z = common.sample_onehot(torch.full((count, common.LATENTS, size.classes), 1 / size.classes))
    return torch.cat([torch.randn(count, size.deter).tanh().half(), z.flatten(1)], -1)


def make_learner(script, device="cpu", actions=CONTINUOUS, replay_device=None, **settings):
    """Return a Learner whose replay holds 40 rows of random steps."""
    agent = make_tiny_agent(script, actions, **settings).to(device)
    args, batch = agent.args, make_random_batch(agent, agent.args.num_envs, 40)
    replay = make_empty_replay(args, actions, torch.bfloat16 if args.amp else torch.float32, replay_device or device)
    for t in range(40):
        replay.add(get_step(batch, t), make_random_states(agent.size, args.num_envs))
    agent.dtype = replay.dtype
    return common.Learner(agent, replay, args)


def make_empty_replay(args, actions=CONTINUOUS, dtype=torch.float32, device="cpu"):
    count, image_size, size = args.num_envs, args.image_size, args.model_size
    all_false, image = (
        torch.zeros(count, dtype=torch.bool),
        torch.zeros(count, image_size, image_size, 3, dtype=torch.uint8),
    )
    obs = common.Obs(image, torch.zeros(count), torch.zeros(count, actions.width), all_false, all_false, all_false)
    z = torch.eye(size.classes)[0].repeat(count, size.latents)
    with torch.device("meta"):
        core = common.RSSM(size, actions)
    return common.Replay(args, core, obs, torch.cat([torch.zeros(count, size.deter), z], -1).to(dtype), device)


def get_step(batch, t):
    return common.Obs.from_fields({name: x[:, t] for name, x in batch.fields().items() if name != "start"})


def get_stored_rows(replay):
    """Return each field of `replay` as (rows, envs, ...), oldest row first."""
    indices = torch.arange(replay.oldest_row, replay.row_count) % replay.capacity
    return {name: field[indices] for name, field in replay.data.items()}


def get_modules_with_gradient(grads):
    """Return the names of the top-level modules with a nonzero gradient in `grads`."""
    return {name.split(".")[0] for name, grad in grads.items() if grad.any()}


def compute_relative_error(actual, expected):
    """Return ||actual - expected|| / ||expected||."""
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-12))


def compute_gradients(agent, loss):
    params = {name: param for name, param in agent.named_parameters() if param.requires_grad}
    grads = torch.autograd.grad(loss, list(params.values()), materialize_grads=True)
    return dict(zip(params, grads, strict=True))


def make_child_environment(**overrides):
    """Return environment variables for a subprocess: no OpenGL backend set, and tests/ on PYTHONPATH."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    unset = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY")
    return {key: value for key, value in os.environ.items() if key not in unset} | {"PYTHONPATH": path} | overrides


def run_python(*argv, cwd=ROOT, **overrides):
    command = [sys.executable, *map(str, argv)]
    return subprocess.run(
        command, cwd=cwd, env=make_child_environment(**overrides), capture_output=True, text=True, timeout=500
    )


def run_main(script, *argv):
    """Run `script` in this process, with `argv` as its command line."""
    saved_globals, sys.argv = (sys.argv, sys.excepthook), [script.__file__, *map(str, argv)]
    try:
        script.main() if hasattr(script, "main") else common.train(script.Args, script.Agent)
    finally:
        sys.argv, sys.excepthook = saved_globals


def read_metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def make_toy_flags(run_dir, *extra_flags):
    """Return flags for a short run: 240 steps of the Counter environment, 3 evaluations and 4 checkpoints."""
    flags = "--preset debug --env-id gym/toy_envs:Counter-v0 --workers 0 --device cpu --batch-size 2 --batch-length 4"
    flags += " --train-ratio 0.5 --total-timesteps 240 --eval-every 80 --eval-episodes 2 --log-every 40 --save-every 60"
    flags += " --horizon 3"
    return [*flags.split(), "--run-dir", str(run_dir), *map(str, extra_flags)]


def read_events(run_dir):
    """Return each tag's (step, value) pairs from the TensorBoard event files, without purging any."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    tags = {}
    for path in sorted(
        run_dir.glob("events.*"), key=lambda path: [int(x) for x in path.name.split(".") if x.isdigit()]
    ):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                tags.setdefault(value.tag, []).append((event.step, value))
    return tags


def read_all_files(directory):
    return {str(path): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_deterministic_metrics(run_dir):
    """Return the rows of metrics.jsonl without the tags that depend on wall-clock time."""
    return [{k: v for k, v in row.items() if "time/" not in k and "SPS" not in k} for row in read_metrics(run_dir)]


def assert_logs_rise(run_dir, expected_eval_steps):
    """Assert that logged steps strictly increase, and that evaluations are logged at `expected_eval_steps`."""
    rows = read_metrics(run_dir)
    for steps in [[row["step"] for row in rows], *([step for step, _ in x] for x in read_events(run_dir).values())]:
        assert steps == sorted(set(steps))
    assert [row["step"] for row in rows if "eval/return" in row] == list(expected_eval_steps)
    assert [step for step, _ in read_events(run_dir)["eval/return"]] == list(expected_eval_steps)


def start_process(*flags):
    """Start dreamerv3.py in a new session. Return the process once it has printed its run directory."""
    command = [sys.executable, "dreamerv3.py", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(command, cwd=ROOT, env=make_child_environment(), start_new_session=True, **pipes)
    assert any(line.startswith("run ") for line in process.stdout)
    return process


class NoHostData(TorchDispatchMode):
    """Rejects host-to-device copies and host reads, which a CUDA graph can't capture."""

    def __torch_dispatch__(self, function, tensor_types, args=(), kwargs=None):
        assert function is not torch.ops.aten.lift_fresh.default, (
            "a tensor made from Python data is a copy from the host"
        )
        assert torch.Tag.data_dependent_output not in function.tags, f"{function} reads a value on the host"
        return function(*args, **(kwargs or {}))


def make_fork(script, **methods):
    """Return a stand-in for `script` whose Agent overrides `methods`."""
    return types.SimpleNamespace(Args=script.Args, Agent=type("Agent", (script.Agent,), methods))


def patch_constructor(script, patch):
    """Return a stand-in for `script` whose Agent calls `patch(self)` at the end of its constructor."""

    def __init__(self, args, actions):
        script.Agent.__init__(self, args, actions)
        patch(self)

    return make_fork(script, __init__=__init__)
