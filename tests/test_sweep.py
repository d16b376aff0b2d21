"""tools/sweep.py on this machine. test_slurm.py has the cluster."""

import json
import shlex
from pathlib import Path

import pytest

import common
import dreamerv3
import mppi
from helpers import ROOT, read_all_files, read_metrics, run_main, run_python
from three_dreamers.console import UserError
from three_dreamers.files import lock_file
from three_dreamers.sweep import cli as sweep
from three_dreamers.sweep.jobs import Job, is_job_running, run_locally

FLAGS = "--preset debug --workers 0 --device cpu --total-timesteps 60 --eval-every 30".split()  # noqa: SIM905


@pytest.mark.parametrize(
    "grid, count",
    [("tasksense-table2", 120), ("tasksense-figure3", 40), ("ne-dmc", 600), ("ne-rooms", 100), ("ne-ablations", 80)],
)
def test_each_grid_has_its_papers_runs(grid, count):
    runs = sweep.plan_jobs(sweep.Options(Path("out"), grid), [])
    assert len(runs) == count
    assert grid not in ("tasksense-table2", "ne-dmc") or {job.total_timesteps for job in runs} == {1_000_000}


def test_a_dry_run_lists_commands_and_writes_nothing(tmp_path, capsys):
    (tmp_path / "my $photos").mkdir()
    variant = f"tau=0.5 backgrounds='{tmp_path}/my $photos'"
    argv = ["--scripts", "tasksense", "--seeds", 7, "--variants", "default", variant, "--dry-run"]
    run_main(sweep, "--out", tmp_path / "out", *argv, "--", "--size", "1m")
    plain, varied = map(shlex.split, capsys.readouterr().out.splitlines())
    assert plain[2:-1] == ["--env-id", "cheetah_run", "--size", "1m", "--seed", "7", "--run-dir"]
    assert {"--tau=0.5", f"--backgrounds={tmp_path}/my $photos"} < set(varied)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options, flags, message",
    [
        ({"grid": "x"}, [], "--grid x: expected one of tasksense-table2"),
        ({"env_ids": ("cheeta_run",)}, [], "cheeta_run.*cheetah_run"),
        ({}, ["--seed=1"], "the sweep sets --seed itself"),
        ({"seeds": (1, -1)}, [], "--seed must be at least 0"),
    ],
)
def test_invalid_options_are_rejected_before_any_run_starts(options, flags, message):
    with pytest.raises(UserError, match=message):
        sweep.plan_jobs(sweep.Options(Path("out"), **options), flags)


@pytest.mark.slow
def test_one_failure_does_not_stop_the_rest_and_a_second_call_skips_or_resumes(tmp_path):
    (tmp_path / "fork.py").write_bytes((ROOT / "ne_dreamer.py").read_bytes())
    argv = [ROOT / "tools/sweep.py", "--out", "out", "--scripts", "fork.py", "--seeds", 1, 2, "--parallel", 2]
    argv += ["--env-ids", "gym/toy_envs:Raises-v0", "gym/toy_envs:Counter-v0"]
    result = run_python(*argv, "--", *FLAGS, cwd=tmp_path)
    logs = [Path(line.strip()) for line in result.stderr.splitlines()[1:]]
    assert result.returncode == 1
    assert len(logs) == 2
    assert all("ZeroDivisionError" in x.read_text() for x in logs)

    argv.remove("gym/toy_envs:Raises-v0")
    before = read_all_files(tmp_path / "out")
    run_dir = tmp_path / "out/gym-toy_envs-Counter-v0__fork__default__2"
    result = run_python(*argv, "--", *FLAGS, cwd=tmp_path)
    assert result.returncode == 0
    assert "2 of them finished" in result.stdout
    assert read_all_files(tmp_path / "out") == before
    assert "--size is 1m in" in run_python(*argv, "--", *FLAGS, "--size", "12m", cwd=tmp_path).stderr
    with open(tmp_path / "fork.py", "a") as file:
        file.write("# a comment, which must not split the report's column\n")
    assert run_python(*argv, "--", *FLAGS, "--total-timesteps", 90, cwd=tmp_path).returncode == 0
    assert [row["step"] for row in read_metrics(run_dir) if "eval/return" in row] == [30, 60, 90]
    assert len({start["code"] for start in json.loads((run_dir / "config.json").read_text())["history"]}) == 1
    assert "| gym/toy_envs:Counter-v0 |" in run_python("tools/report.py", tmp_path / "out").stdout


@pytest.mark.parametrize("variant", ["seed=7", "env_id=walker_run", "run-dir=x", "eval-only"])
def test_a_variant_cannot_set_what_the_sweep_sets(variant):
    with pytest.raises(UserError, match="the sweep sets"):
        sweep.plan_jobs(sweep.Options(Path("out"), variants=(variant,)), [])


def test_a_resumed_sweep_overrides_the_mutable_settings_of_a_trial(tmp_path):
    options = sweep.Options(tmp_path, scripts=("dreamerv3",), env_ids=("gym/toy_envs:Counter-v0",), seeds=(1,))
    (trial,) = sweep.plan_jobs(options, [*FLAGS, "--no-amp"])
    run_main(dreamerv3, *trial.command[2:])
    (real,) = sweep.plan_jobs(options, ["--preset", "debug", "--eval-every", "30"])
    args = common.parse(dreamerv3.Args, real.command[2:])
    assert sweep.is_job_finished(trial)
    assert not sweep.is_job_finished(real)
    assert (args.total_timesteps, args.amp, args.device, args.workers) == (2000, True, "auto", None)


def test_a_resumed_sweep_may_change_only_the_flags_that_a_fork_marks_as_operational(tmp_path):
    options = sweep.Options(tmp_path, scripts=("mppi",), env_ids=("gym/toy_envs:Counter-v0",), seeds=(1,))
    (job,) = sweep.plan_jobs(options, [])
    job.run_dir.mkdir()
    config = {"format": 3, "script": "mppi", "history": [{"data": {}}], "device": "auto", "eval_plan_iterations": 1}
    (job.run_dir / "config.json").write_text(json.dumps(config))
    (job,) = sweep.plan_jobs(options, [])
    assert common.parse(mppi.Args, job.command[2:]).eval_plan_iterations == mppi.Args.eval_plan_iterations
    (job.run_dir / "config.json").write_text(json.dumps(config | {"horizon": 3}))
    with pytest.raises(UserError, match="--horizon is 3"):
        sweep.plan_jobs(options, [])


def test_a_run_that_outlived_its_sweep_is_awaited_and_keeps_its_slot(tmp_path, capsys):
    (tmp_path / "logs").mkdir()
    events = tmp_path / "events"

    def make_job(name, script):
        return Job(["sh", "-c", f"{script} >>{events}"], tmp_path / name, 1)

    orphan = make_job("a", "sleep 0.5; echo orphan").start_process()
    assert run_locally([make_job("b", "echo b"), make_job("a", "echo a")], parallel=1) == []
    assert orphan.wait() == 0
    assert events.read_text().split() == ["orphan", "a", "b"]
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["waiting", "finished", "finished"]


def test_a_run_that_was_started_by_hand_counts_as_running(tmp_path):
    job = Job([], tmp_path, 1)
    with open(tmp_path / ".lock", "a") as lock:
        lock_file(lock, wait=False)
        assert is_job_running(job)
    assert not is_job_running(job)
