"""Complete runs: step counts, logs, evaluation and videos."""

import copy
import io
import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

import common
import dreamerv3
import tasksense
from helpers import (
    ROOT,
    SCRIPTS,
    SMALL_IMAGE_FLAGS,
    make_child_environment,
    make_toy_flags,
    read_all_files,
    read_deterministic_metrics,
    read_events,
    read_metrics,
    run_main,
    run_python,
)
from three_dreamers.config import read_config
from three_dreamers.files import load_tensors
from three_dreamers.training.evaluation import Evaluator

pytestmark = pytest.mark.slow


def test_updates_overlap_with_workers_only_with_a_spare_cpu_and_give_the_same_metrics(tmp_path, monkeypatch):
    update, overlapped = common.Run.update, {}

    def recording_update(run):
        update(run)
        overlapped.setdefault(run.run_dir.name, set()).add(run.envs.stepping)

    monkeypatch.setattr(common.Run, "update", recording_update)
    for name, cpu_count in (("full", 1), ("spare", 1000)):
        monkeypatch.setattr("three_dreamers.training.trainer.get_cpu_count", lambda cpu_count=cpu_count: cpu_count)
        run_main(dreamerv3, *make_toy_flags(tmp_path / name, "--workers", 2, *SMALL_IMAGE_FLAGS))
    assert overlapped == {"full": {False}, "spare": {True}}
    assert read_deterministic_metrics(tmp_path / "full") == read_deterministic_metrics(tmp_path / "spare")


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_directory_is_complete_and_repeatable(script, tmp_path, capsys):
    for name in "ab":
        run_main(script, *make_toy_flags(tmp_path / name))
    run_dir, output = tmp_path / "a", capsys.readouterr().out
    assert all(f"{label} " in output for label in ("device", "precision", "renderer", "parameters", "GB", "run"))
    config = json.loads((run_dir / "config.json").read_text())
    assert vars(script.Args()).keys() | {"parameters", "versions", "format"} <= config.keys()
    for name in ("common.py", f"{script.__name__}.py"):
        assert (run_dir / "source" / name).read_bytes() == (ROOT / name).read_bytes()

    rows, events = read_metrics(run_dir), read_events(run_dir)
    tags = {tag for row in rows for tag in row} - {"step"}
    assert {"charts/episodic_return", "charts/SPS", "charts/updates", "charts/grad_norm", "time/update_ms"} <= tags
    assert {"entropy/actor", "entropy/prior", "entropy/posterior", "losses/dyn", "losses/repval"} <= tags
    assert ("charts/attention" in tags) == (script is tasksense)
    assert [row["step"] for row in rows if "eval/return" in row] == [80, 160, 240]
    assert "losses/total" in rows[-1]
    assert tags == {tag for tag in events if not tag.startswith("pictures/")}
    for tag in tags:
        logged = [(row["step"], pytest.approx(row[tag], rel=1e-5)) for row in rows if tag in row]
        assert [(step, value.simple_value) for step, value in events[tag]] == logged

    extra_videos = {dreamerv3: {"open_loop": 3}, tasksense: {"attention": 6}}.get(script, {})
    for name, panel_count in ({"policy": 1} | extra_videos).items():
        step, value = events[f"pictures/{name}"][-1]
        gif = Image.open(io.BytesIO(value.image.encoded_image_string))
        size = (64, 64) if name == "policy" else (132 * panel_count - 4, 128 + 23)  # with gaps, and a line of labels
        assert (step, gif.format, gif.size) == (240, "GIF", size)
        assert gif.n_frames > 1
        assert (run_dir / f"pictures/{name}-240.gif").exists()
        assert Image.open(run_dir / f"pictures/{name}-240.png").height == 34 + 196 * panel_count - 4

    assert read_deterministic_metrics(run_dir) == read_deterministic_metrics(tmp_path / "b")


@pytest.mark.parametrize("action_repeat, env_count, train_ratio", [(1, 1, 1), (50, 3, 2), (20, 5, 0.7)])
def test_step_and_update_counts_follow_the_action_repeat_and_train_ratio(
    action_repeat, env_count, train_ratio, tmp_path
):
    iteration_count, total_timesteps = 61, 60 * action_repeat * env_count + 1  # reached within the last iteration
    flags = ["--env-id", "cartpole_balance", "--action-repeat", action_repeat]
    flags += ["--num-envs", env_count, "--train-ratio", train_ratio, *SMALL_IMAGE_FLAGS]
    flags += ["--total-timesteps", total_timesteps, "--eval-every", 10**6, "--eval-episodes", 1, "--save-every", 10**6]
    run_main(dreamerv3, *make_toy_flags(tmp_path, *flags))
    checkpoint, last = load_tensors(tmp_path / "checkpoint.pt"), read_metrics(tmp_path)[-1]
    assert checkpoint["progress"]["step"] == iteration_count * action_repeat * env_count
    assert last["step"] == total_timesteps
    reset_count = 1 + iteration_count * action_repeat // 1000  # a reset adds a row, but is not a step
    assert checkpoint["replay"]["row_count"] == iteration_count + reset_count
    assert checkpoint["replay"]["oldest_row"] == 0
    prefill = 4 + -(-8 // env_count) - 1  # iterations until replay holds 8 sequences
    expected_updates = int((iteration_count - prefill) * env_count * train_ratio / 8)
    assert last["charts/updates"] == checkpoint["optimizer"]["count"] == expected_updates


def test_an_evaluation_uses_the_weights_of_its_start_step_while_training_continues(tmp_path, monkeypatch):
    state_at_boundary, updates_since_boundary, runs, evaluate, step = {}, [], [], common.Run.evaluate, Evaluator.step

    def recording_evaluate(run):
        runs.append(run)
        state_at_boundary.setdefault(
            run.get_interval_boundary(80), (copy.deepcopy(run.agent.actor.state_dict()), run.progress.updates)
        )
        evaluate(run)

    def recording_step(evaluator):
        run = runs[0]
        weights, updates = state_at_boundary[run.progress.last_eval_step]
        assert all(torch.equal(x, weights[name]) for name, x in run.evaluators["eval"].agent.actor.state_dict().items())
        updates_since_boundary.append(run.progress.updates - updates)
        step(evaluator)

    monkeypatch.setattr(common.Run, "evaluate", recording_evaluate)
    monkeypatch.setattr(Evaluator, "step", recording_step)
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--learning-rate", 0.1, "--train-ratio", 2, *SMALL_IMAGE_FLAGS))
    assert max(updates_since_boundary) > 2


def test_evaluation_runs_exactly_eval_episodes_episodes():
    args = dreamerv3.Args(env_id="gym/toy_envs:Counter-v0", action_repeat=1, size="1m", eval_episodes=19, workers=0)
    agent = dreamerv3.Agent(args, common.Actions(4, True))
    agent.actor.logits[-1].bias.data[0] = 100
    evaluator = Evaluator(args)
    possible_returns = {round(length * (length + 1) / 2 + 0.2 * length, 2) for length in range(5, 20)}
    for _ in range(2):
        evaluator.start(agent, 0)
        evaluator.finish()
        assert len(evaluator.returns) == 19
        assert {round(x, 2) for x in evaluator.returns} <= possible_returns


def test_a_copied_script_trains_and_concurrent_runs_get_separate_directories(tmp_path):
    (tmp_path / "my_idea.py").write_bytes((ROOT / "tasksense.py").read_bytes())
    command = [sys.executable, "my_idea.py", *make_toy_flags("")[:-2], "--total-timesteps", "40", "--workers", "1"]
    processes = [
        subprocess.Popen(command, cwd=tmp_path, env=make_child_environment(OMP_NUM_THREADS="1")) for _ in range(2)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    first, second = (tmp_path / "runs").iterdir()
    assert all(x.name.startswith("gym-toy_envs-Counter-v0__my_idea__1__") for x in (first, second))
    assert read_config(first)["script"] == "my_idea"
    assert (first / "source/my_idea.py").exists()


def test_eval_only_needs_no_replay_accepts_other_backgrounds_and_writes_only_to_eval(tmp_path):
    flags = ["--preset", "debug", "--action-repeat", 50, "--total-timesteps", 3000, "--workers", 0]
    run_main(tasksense, *flags, "--run-dir", tmp_path / "run")
    (tmp_path / "run/replay").rename(tmp_path / "elsewhere")
    (tmp_path / "backgrounds").mkdir()
    Image.new("RGB", (8, 8), "red").save(tmp_path / "backgrounds/red.png")
    before = read_all_files(tmp_path / "run")
    flags = ["--eval-only", "--eval-episodes", 3, "--backgrounds", tmp_path / "backgrounds"]
    result = run_python("tasksense.py", "--run-dir", tmp_path / "run", *flags)
    assert result.returncode == 0, result.stderr
    assert "±" in result.stdout, result.stderr
    assert "over 3 episodes" in result.stdout, result.stderr
    assert {path: data for path, data in read_all_files(tmp_path / "run").items() if "/eval/" not in path} == before
    assert Image.open(*tmp_path.glob("run/eval/policy-*backgrounds*.gif")).convert("RGB").getpixel((0, 0))[0] > 240
