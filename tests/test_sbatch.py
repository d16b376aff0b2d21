"""What the sweep submits, against fakes of Slurm's commands. test_slurm.py has a real cluster."""

import dataclasses
import os
import re

import pytest
import submitit  # noqa: F401  importing it closes every logging handler, so do that before there are any

import common
import dreamerv3
from helpers import run_python
from three_dreamers.console import UserError
from three_dreamers.sweep import cli as sweep
from three_dreamers.sweep import slurm


def write_command(path, script):
    path.write_text(f"#!/bin/sh\ncd {path.parent}\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def options(tmp_path, monkeypatch):
    """Return the options of a sweep of two runs. sbatch accepts it and saves its environment. The queue is empty."""
    write_command(tmp_path / "sbatch", "env >environment; echo Submitted batch job 7")
    write_command(tmp_path / "srun", "")
    write_command(tmp_path / "squeue", "")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0)
    env_ids = ("gym/toy_envs:Counter-v0",)
    return sweep.Options(tmp_path / "out", scripts=("dreamerv3",), env_ids=env_ids, seeds=(1, 2), slurm=True, cpus=5)


def submit_sweep(options):
    """Return the submitted script. No job runs, so all are reported as failed."""
    jobs = sweep.plan_jobs(options, [])
    assert slurm.run_on_slurm(jobs, options, None) == jobs
    return next(options.out.rglob("7_submission.sh")).read_text()


@pytest.mark.slow
def test_jobs_get_their_cores_require_their_gpu_and_fail_when_their_run_does(options, tmp_path):
    assert re.search(r"^srun .*--cpus-per-task=5", submit_sweep(options), re.MULTILINE)
    job = sweep.plan_jobs(options, [])[0]
    assert common.parse(dreamerv3.Args, job.command[2:]).device == "cuda"
    unpickle = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).function.run_dir)"
    result = run_python("-c", unpickle, next(tmp_path.rglob("7_0_submitted.pkl")), cwd=tmp_path, PYTHONPATH="")
    assert result.stdout == f"{job.run_dir}\n", result.stderr
    with pytest.raises(RuntimeError, match="exit code 3"):
        dataclasses.replace(job, command=["sh", "-c", "exit 3"])()


@pytest.mark.parametrize(
    "sbatch, added, removed",
    [
        ("mem-per-cpu=4G exclusive", "--mem-per-cpu=4G --exclusive", "--mem=32GB"),
        ("mem_per_gpu=9G exclusive=user", "--mem-per-gpu=9G --exclusive=user", "--mem=32GB"),
        ("gres=gpu:a100:1", "--gres=gpu:a100:1", "--gpus-per-node=1"),
        ("gres=tmp:5G", "--gres=tmp:5G", ""),
        ("cpus-per-gpu=4 --no-requeue", "--cpus-per-gpu=4 --no-requeue", "--cpus-per-task=5 --requeue"),
        ("job-name=mine time=1:00:00", "--job-name=mine --time=1:00:00", "--job-name=sweep --time=240"),
        ("cpus-per-task=2", "--cpus-per-task=2", "--cpus-per-task=5"),
    ],
)
def test_sbatch_options_replace_the_defaults_that_they_conflict_with(sbatch, added, removed, options):
    defaults = re.findall(r"#SBATCH (.*)", submit_sweep(options))
    script = submit_sweep(dataclasses.replace(options, sbatch=tuple(sbatch.split())))
    expected = [option for option in defaults if option not in removed.split()] + added.split()
    assert {"--ntasks-per-node=1", *removed.split()} <= set(defaults)
    assert sorted(re.findall(r"#SBATCH (.*)", script)) == sorted(expected)
    assert ("--cpus-per-task=5" in script) == ("cpus-per" not in sbatch)


@pytest.mark.parametrize("option", ["-A", "account mine", "comment=a\nb", "array=0-9", "output=x", "ntasks=4"])
def test_an_sbatch_option_that_would_break_the_job_is_rejected(option, options):
    with pytest.raises(UserError, match="^--sbatch [^\n]*$"):
        submit_sweep(dataclasses.replace(options, sbatch=(option,)))


def test_sbatch_gets_the_users_variables_but_not_those_of_an_enclosing_job(options, tmp_path, monkeypatch):
    kept = {"SLURM_CONF", "SBATCH_ACCOUNT"}
    removed = {"SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CPU_BIND", "SRUN_CPUS_PER_TASK"}
    for name in kept | removed:
        monkeypatch.setenv(name, "1")
    submit_sweep(options)
    names = {line.split("=")[0] for line in (tmp_path / "environment").read_text().splitlines()}
    assert names & (kept | removed) == kept
    assert kept | removed <= os.environ.keys()


def test_a_rejected_job_is_a_one_line_error(options, tmp_path, capsys):
    write_command(tmp_path / "sbatch", "echo 'sbatch: error: invalid partition\nsbatch: error: failed' >&2; exit 1")
    with pytest.raises(UserError, match="^sbatch rejected the job: sbatch: error: invalid partition sbatch: error: f"):
        submit_sweep(options)
    assert not capsys.readouterr().err


def test_a_repeated_sweep_waits_for_the_jobs_that_are_still_queued(options, tmp_path, monkeypatch):
    submit_sweep(options)
    responses = iter([(1, ""), (0, "7_1"), (0, "7_1"), (0, "")])  # squeue fails once, which does not empty the queue
    run_process = slurm.subprocess.run

    def run_squeue(command, **keywords):
        exit_code, output = next(responses)
        return run_process(["sh", "-c", f"echo {output}; exit {exit_code}"], **keywords)

    jobs = sweep.plan_jobs(options, [])
    submitted = []
    monkeypatch.setattr(slurm.subprocess, "run", run_squeue)
    monkeypatch.setattr(slurm, "submit_jobs", lambda jobs, *arguments: submitted.extend(jobs))
    monkeypatch.setattr(slurm, "is_job_finished", lambda job: True)
    assert slurm.run_on_slurm(jobs, options, None) == []
    assert submitted == jobs[:1]
    assert not list(responses)
