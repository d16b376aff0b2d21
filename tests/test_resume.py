"""Resuming after a signal, SIGKILL, a failed write or a non-finite loss."""

import json
import os
import random
import shlex
import signal
import time
from pathlib import Path

import pytest
import torch

import common
import dreamerv3
import tasksense
from helpers import (
    SCRIPTS,
    SMALL_IMAGE_FLAGS,
    assert_logs_rise,
    get_stored_rows,
    make_toy_flags,
    read_all_files,
    run_main,
    run_python,
    start_process,
)
from three_dreamers.config import FORMAT, read_config
from three_dreamers.console import UserError
from three_dreamers.files import load_tensors

pytestmark = pytest.mark.slow


def snapshot_run_state(run):
    replay = run.replay
    tensors = {f"replay.{name}": x for name, x in get_stored_rows(replay).items()}
    tensors |= {"span": replay.span, "online_cursor": replay.online_cursor}
    tensors |= {f"master.{name}": x for name, x in run.learner.optimizer.weights.items()}
    tensors |= run.agent.state_dict() | run.learner.optimizer.state_dict() | {"random": torch.get_rng_state()}
    if run.evaluating:
        tensors |= {f"evaluating.{name}": x for name, x in run.evaluators["eval"].agent.state_dict().items()}
    return {name: x.clone() for name, x in tensors.items()}, vars(run.progress) | {"seconds": 0}


@pytest.mark.parametrize("script", SCRIPTS)
def test_three_resumes_restore_all_state(script, tmp_path, monkeypatch):
    update, states = common.Run.update, []

    def interrupted_update(run):
        if len(states) < 3 and run.learner.runner.call_count and run.evaluating == (len(states) == 1):
            states.append(snapshot_run_state(run))
            os.kill(os.getpid(), signal.SIGINT)
        update(run)

    monkeypatch.setattr(common.Run, "update", interrupted_update)
    flags = make_toy_flags(tmp_path, "--buffer-size", 60, "--train-ratio", 2, *SMALL_IMAGE_FLAGS)
    for _ in range(3):
        with pytest.raises(SystemExit) as exit_info:
            run_main(script, *flags)
        assert exit_info.value.code == 130
        with common.Run(common.parse(script.Args, ["--run-dir", str(tmp_path)]), script.Agent) as run:
            (tensors, counters), (expected, expected_counters) = snapshot_run_state(run), states[-1]
        assert counters == expected_counters | {"resumes": len(states)}
        assert tensors.keys() == expected.keys()
        assert [name for name in tensors if not torch.equal(tensors[name], expected[name])] == []
    assert any(name.startswith("evaluating") for tensors, _ in states for name in tensors)
    run_main(script, *flags)
    assert_logs_rise(tmp_path, (80, 160, 240))


def test_a_finished_run_exits_unchanged_and_a_larger_total_timesteps_resumes_it(tmp_path, capsys):
    run_main(dreamerv3, *make_toy_flags(tmp_path))
    before = read_all_files(tmp_path)
    for flags in (
        make_toy_flags(tmp_path),
        ["--run-dir", tmp_path],
        make_toy_flags(tmp_path, "--total-timesteps", 100),
    ):
        with pytest.raises(SystemExit) as exit_info:
            run_main(dreamerv3, *flags)
        assert exit_info.value.code == 0
    assert read_all_files(tmp_path) == before
    assert "finished" in capsys.readouterr().out
    run_main(dreamerv3, "--run-dir", tmp_path, "--total-timesteps", 800)
    assert_logs_rise(tmp_path, range(80, 801, 80))
    assert load_tensors(tmp_path / "checkpoint.pt")["replay"]["oldest_row"] == 0


def test_a_run_resumes_across_compile_modes_and_precisions(tmp_path):
    with torch.compiler.set_stance(force_backend="eager"):
        for index, flags in enumerate([("--compile", "--amp"), ("--no-compile", "--no-amp"), ("--compile", "--amp")]):
            run_main(dreamerv3, *make_toy_flags(tmp_path, *flags, "--total-timesteps", 80 * (index + 1)))
    assert_logs_rise(tmp_path, (80, 160, 240))


def test_resume_errors_name_their_cause_and_modify_no_file(tmp_path):
    run_dir = tmp_path / "run"
    run_main(dreamerv3, *make_toy_flags(run_dir, "--total-timesteps", 80))
    (tmp_path / "thesis.tex").write_text("precious")

    def assert_rejected(script, flags, message):
        before = read_all_files(tmp_path)
        with pytest.raises(UserError, match=message):
            run_main(script, *flags)
        assert read_all_files(tmp_path) == before

    assert_rejected(dreamerv3, make_toy_flags(run_dir, "--seed", 2), "--seed is 1")
    assert_rejected(tasksense, make_toy_flags(run_dir), "made by dreamerv3.py")
    assert_rejected(dreamerv3, make_toy_flags(tmp_path), "holds other files")
    assert_rejected(dreamerv3, make_toy_flags(tmp_path / "thesis.tex"), "Not a directory")
    with common.Run(common.parse(dreamerv3.Args, make_toy_flags(run_dir)), dreamerv3.Agent):
        assert_rejected(dreamerv3, make_toy_flags(run_dir), "in use by another process")
    next((run_dir / "replay").glob("frames*")).unlink()
    assert_rejected(dreamerv3, make_toy_flags(run_dir), "can't read .*frames")
    torch.save({"progress": Path("pickled code")}, run_dir / "checkpoint.pt")
    assert_rejected(dreamerv3, make_toy_flags(run_dir), "can't read .*checkpoint.pt")
    (run_dir / "checkpoint.pt").unlink()
    assert_rejected(dreamerv3, make_toy_flags(run_dir), "no checkpoint.pt")
    (run_dir / "config.json").write_text(json.dumps(read_config(run_dir) | {"format": FORMAT + 1}))
    assert_rejected(dreamerv3, make_toy_flags(run_dir), "upgrade")


def test_a_non_finite_loss_is_reported_and_the_last_checkpoint_is_kept(tmp_path, monkeypatch):
    loss, calls = common.continue_loss, iter(range(9, -100, -1))
    monkeypatch.setattr(common, "continue_loss", lambda *args: loss(*args) * (1 if next(calls) else torch.nan))
    with pytest.raises(UserError, match="non-finite losses/con, losses/total"):
        run_main(dreamerv3, *make_toy_flags(tmp_path))
    checkpoint = load_tensors(tmp_path / "checkpoint.pt")
    assert checkpoint["progress"]["last_save_step"] == 120
    assert all(x.isfinite().all() for x in checkpoint["weights"].values())


def test_a_run_resumes_after_a_failed_write(tmp_path):
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 80))
    code = "import resource, dreamerv3; resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21)); dreamerv3.main()"
    result = run_python("-c", code, *make_toy_flags(tmp_path))
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert "Traceback" not in result.stderr
    run_main(dreamerv3, *make_toy_flags(tmp_path))
    assert_logs_rise(tmp_path, (80, 160, 240))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_process_group_saves_and_prints_a_resume_command(signal_number, tmp_path):
    run_dir = tmp_path / "it's my run"
    flags = ["--workers", 1, "--total-timesteps", 10_000, "--save-every", 10_000, *SMALL_IMAGE_FLAGS]
    process = start_process(*make_toy_flags(run_dir, *flags))
    assert any("evaluation return" in line for line in process.stdout)
    os.killpg(process.pid, signal_number)
    output = process.communicate(timeout=60)[0]
    step = load_tensors(run_dir / "checkpoint.pt")["progress"]["step"]
    assert process.returncode == 128 + signal_number
    assert step >= 80
    assert "Traceback" not in output
    argv = shlex.split(output.split("Resume with: python ")[1].splitlines()[0])
    assert run_python(*argv, "--total-timesteps", step // 80 * 80 + 80).returncode == 0
    assert_logs_rise(run_dir, range(80, step + 81, 80))


def test_a_run_resumes_after_sigkill_at_random_times(tmp_path):
    """Set KILLS=30 for a longer test. Every second SIGKILL is sent while a checkpoint is being written."""
    rng, kills_during_save, kills_after_wraparound = random.Random(0), 0, 0
    flags = make_toy_flags(
        tmp_path, "--workers", 1, "--buffer-size", 60, "--total-timesteps", 100_000, "--save-every", 30
    )
    for kill_index in range(100):
        if kill_index >= int(os.environ.get("KILLS", 4)) and kills_during_save and kills_after_wraparound:
            break
        process = start_process(*flags)
        if kill_index >= 2:  # however slow the start is, the run then gets far enough for replay to wrap
            assert any("evaluation return" in line for line in process.stdout)
        time.sleep(rng.uniform(0, 1.5))
        while kill_index % 2 and not (list(tmp_path.glob("*.partial")) or list(tmp_path.glob("replay/*.partial"))):
            assert process.poll() is None
        process.kill()
        process.communicate(timeout=60)  # the pipe closes only once every worker has exited too
        kills_during_save += any(tmp_path.rglob("*.partial"))
        if (tmp_path / "checkpoint.pt").exists():
            kills_after_wraparound += load_tensors(tmp_path / "checkpoint.pt")["replay"]["oldest_row"] > 0
    total_timesteps = load_tensors(tmp_path / "checkpoint.pt")["progress"]["step"] // 80 * 80 + 160
    run_main(dreamerv3, *flags, "--total-timesteps", total_timesteps)
    print(f"{kill_index} kills: {kills_during_save} during a save, {kills_after_wraparound} after replay wrapped")
    assert kills_during_save
    assert kills_after_wraparound
    assert not any(tmp_path.rglob("*.partial"))
    assert_logs_rise(tmp_path, range(80, total_timesteps + 1, 80))
    assert sum(path.stat().st_size for path in (tmp_path / "replay").iterdir()) < 3 * 60 * 15_000
