"""Every exit saves a checkpoint if the learner's state is consistent, and loading validates the saved files."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import common
import dreamerv3
from env_helpers import open_envs, roll_out
from helpers import (
    ROOT,
    assert_logs_rise,
    make_child_environment,
    make_toy_flags,
    read_all_files,
    read_metrics,
    run_main,
    start_process,
)
from three_dreamers import console, video
from three_dreamers.config import read_config
from three_dreamers.console import UserError
from three_dreamers.envs import worker as worker_module
from three_dreamers.files import load_tensors
from three_dreamers.training import evaluation

pytestmark = pytest.mark.slow

NO_PERIODIC_SAVE = "--save-every", 10**6


def read_checkpoint_step(run_dir):
    return load_tensors(run_dir / "checkpoint.pt")["progress"]["step"]


def test_sighup_saves_a_checkpoint(tmp_path):
    process = start_process(*make_toy_flags(tmp_path, "--workers", 1, "--total-timesteps", 10_000, *NO_PERIODIC_SAVE))
    assert any("evaluation return" in line for line in process.stdout)
    process.stdout.close()
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(60) == 128 + signal.SIGHUP
    assert read_checkpoint_step(tmp_path) >= 80


def test_a_run_with_a_closed_stdout_finishes_and_saves(tmp_path):
    process = start_process(*make_toy_flags(tmp_path, *NO_PERIODIC_SAVE))
    process.stdout.close()
    assert process.wait(120) == 0
    assert read_checkpoint_step(tmp_path) >= 240
    assert_logs_rise(tmp_path, (80, 160, 240))


def test_sighup_to_a_sweep_saves_its_runs(tmp_path):
    flags = "--scripts dreamerv3 --seeds 1 --env-ids gym/toy_envs:Counter-v0 -- --preset debug --workers 0 --device cpu"
    command = [sys.executable, "tools/sweep.py", "--out", tmp_path, *flags.split(), "--total-timesteps", "100000"]
    sweep = subprocess.Popen(
        command, cwd=ROOT, env=make_child_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    while not list(tmp_path.glob("*/metrics.jsonl")):
        assert sweep.poll() is None
        time.sleep(0.1)
    sweep.stdout.close()
    sweep.send_signal(signal.SIGHUP)
    assert sweep.wait(60) != 0
    assert 0 < read_checkpoint_step(next(tmp_path.glob("gym*"))) < 100_000


@pytest.mark.parametrize("workers", [0, 1])
def test_an_intermittent_simulator_error_saves_a_checkpoint_that_resumes(workers, tmp_path):
    flags = make_toy_flags(
        tmp_path, "--env-id", "gym/toy_envs:Glitchy-v0", "--workers", workers, "--eval-episodes", 1, *NO_PERIODIC_SAVE
    )
    steps = []
    for _ in range(20):
        try:
            run_main(dreamerv3, *flags)
            break
        except (RuntimeError, UserError) as error:
            assert "simulator glitch" in str(error)
            steps.append(read_checkpoint_step(tmp_path))
    assert steps == sorted(steps)
    assert steps[-1] > 0
    assert_logs_rise(tmp_path, (80, 160, 240))


@pytest.mark.parametrize("exception", [ZeroDivisionError, MemoryError, KeyboardInterrupt, SystemExit, None])
def test_any_exit_from_the_loop_saves_a_checkpoint(exception, tmp_path):
    with (
        pytest.raises(exception) if exception else contextlib.nullcontext(),
        common.Run(common.parse(dreamerv3.Args, make_toy_flags(tmp_path)), dreamerv3.Agent) as run,
    ):
        for _ in range(3):
            run.envs.send(run.act(run.observe()))
        if exception:
            raise exception
    assert read_checkpoint_step(tmp_path) == 4


def test_an_interrupted_optimizer_step_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(common.LaProp, "compute_delta", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_main(dreamerv3, *make_toy_flags(tmp_path))
    assert read_checkpoint_step(tmp_path) == 0


def test_a_signal_at_an_episode_end_logs_no_step_twice(tmp_path, monkeypatch):
    log_and_save = common.Run.log_and_save

    def stop_at_episode_end(run):
        if run.step in run.log.pending and run.step % 40:
            os.kill(os.getpid(), signal.SIGTERM)
        log_and_save(run)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(common.Run, "log_and_save", stop_at_episode_end)
        run_main(dreamerv3, *make_toy_flags(tmp_path))
    assert read_metrics(tmp_path)[-1]["step"] == read_checkpoint_step(tmp_path)
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--log-every", 1, "--total-timesteps", 80))
    assert_logs_rise(tmp_path, (80,))


def test_time_spent_suspended_does_not_count_toward_the_worker_timeout(monkeypatch):
    with open_envs("gym/toy_envs:Counter-v0", workers=1) as envs:
        monkeypatch.setattr(worker_module, "REPLY_TIMEOUT", 2)
        worker_pid = envs.workers[0].process.pid
        envs.receive()
        os.kill(worker_pid, signal.SIGSTOP)
        envs.send(torch.zeros(1, 4))
        envs.poll_callback = lambda: (time.sleep(2.5), os.kill(worker_pid, signal.SIGCONT))  # simulates a suspension
        assert not envs.receive().is_first


def test_a_signal_is_handled_while_a_worker_hangs(tmp_path, monkeypatch):
    receive = worker_module.ProcessWorker.receive

    def receive_with_signal(worker, poll_callback):
        return receive(
            worker, lambda: (checkpoint_path.exists() and os.kill(os.getpid(), signal.SIGTERM), poll_callback())
        )

    checkpoint_path = tmp_path / "checkpoint.pt"
    monkeypatch.setattr(worker_module.ProcessWorker, "receive", receive_with_signal)
    monkeypatch.setattr(worker_module, "PENDING_STEP_TIMEOUT", 0)
    with pytest.raises(SystemExit):
        run_main(
            dreamerv3, *make_toy_flags(tmp_path, "--env-id", "gym/toy_envs:Hangs-v0", "--workers", 1, *NO_PERIODIC_SAVE)
        )
    assert read_checkpoint_step(tmp_path) > 40


def test_subprocesses_of_an_environment_receive_signals_and_exit_with_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CHILDREN", str(tmp_path / "ids"))
    with open_envs("gym/toy_envs:Parent-v0", workers=1) as envs:
        roll_out(envs, 2)
    assert (tmp_path / "ids.ended").read_text() == f"{-signal.SIGTERM}\n"
    status = Path("/proc", (tmp_path / "ids").read_text().split()[1], "status")
    for _ in range(100):
        with contextlib.suppress(OSError):
            if "zombie" not in status.read_text():
                time.sleep(0.1)
                continue
        return
    pytest.fail("the second subprocess is still running")


@pytest.fixture
def finished_run(tmp_path):
    run_main(dreamerv3, *make_toy_flags(tmp_path / "run", "--total-timesteps", 40))
    return tmp_path / "run"


@pytest.mark.parametrize("pattern", ["checkpoint.pt", "replay/frames*"])
def test_a_corrupt_file_is_rejected_by_name(pattern, finished_run):
    path = max(finished_run.glob(pattern), key=lambda path: path.stat().st_size)
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)
    before = read_all_files(finished_run)
    with pytest.raises(UserError, match=f"{path.name}: it is damaged"):
        run_main(dreamerv3, *make_toy_flags(finished_run))
    assert read_all_files(finished_run) == before


def test_a_truncated_log_is_reported_and_later_rows_are_intact(finished_run, capsys):
    os.truncate(finished_run / "metrics.jsonl", (finished_run / "metrics.jsonl").stat().st_size - 20)
    run_main(dreamerv3, *make_toy_flags(finished_run, "--total-timesteps", 80))
    assert "has lost rows" in capsys.readouterr().out
    assert [row["step"] for row in read_metrics(finished_run) if "eval/return" in row] == [80]


def test_a_run_without_replay_files_still_supports_eval_only_and_init_from(finished_run, tmp_path, capsys):
    shutil.rmtree(finished_run / "replay")
    with pytest.raises(UserError, match="--eval-only still evaluates it, and --init-from"):
        run_main(dreamerv3, *make_toy_flags(finished_run))
    run_main(dreamerv3, "--run-dir", finished_run, "--eval-only")
    assert "evaluating the checkpoint of step 40, after 1 updates" in capsys.readouterr().out
    run_main(dreamerv3, *make_toy_flags(tmp_path / "next", "--init-from", finished_run, "--total-timesteps", 20))


def test_eval_only_on_a_read_only_run_prints_the_return_and_one_warning(finished_run, capsys, monkeypatch):
    def raise_read_only(*args, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(video.Path, "mkdir", raise_read_only)  # permissions would not stop root
    capsys.readouterr()
    run_main(dreamerv3, "--run-dir", finished_run, "--eval-only")
    _, score, warning = capsys.readouterr().out.splitlines()
    assert score.startswith("return ")
    assert warning.endswith("Read-only file system")


def test_a_long_evaluation_shows_its_progress(finished_run, capsys, monkeypatch):
    monkeypatch.setattr(evaluation, "PROGRESS_BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(console, "LOG_FILE_REFRESH_SECONDS", 0)
    run_main(dreamerv3, "--run-dir", finished_run, "--eval-only")
    assert "0 of 2 episodes" in capsys.readouterr().err


def test_a_file_system_without_locks_warns_and_trains(tmp_path, monkeypatch, capsys):
    def raise_no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 20))
    assert capsys.readouterr().out.count("can't be locked") == 1
    assert read_checkpoint_step(tmp_path) >= 20


def test_history_records_the_precision_of_each_start(tmp_path, monkeypatch):
    monkeypatch.setattr("three_dreamers.hardware.has_fast_bfloat16", lambda device: True)
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 20))
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 40, "--no-amp"))
    config = read_config(tmp_path)
    assert [x["precision"] for x in (config, *config["history"])] == ["bfloat16", "bfloat16", "float32"]


def test_the_last_return_is_logged_even_if_pictures_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(dreamerv3.Agent, "pictures", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 20))
    assert_logs_rise(tmp_path, (20,))


def test_closing_a_retained_wrapper_does_not_close_stderr(capsys):
    with console.ignore_broken_pipe():
        retained_stream = sys.stderr
    retained_stream.close()
    assert not sys.stderr.closed
