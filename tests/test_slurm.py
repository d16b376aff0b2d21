"""tools/sweep.py on a real one-node Slurm, which this test starts on loopback.

Opt in with TEST_SLURM=1, as root, with Debian's slurm-wlm installed.
"""

import os
import socket
import subprocess
import sys
import time

import pytest

from helpers import ROOT, assert_logs_rise, make_child_environment, read_metrics

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get("TEST_SLURM"), reason="opt in with TEST_SLURM=1")]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


@pytest.fixture
def cluster(tmp_path_factory):
    directory, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().split(".")[0]
    (directory / "key").write_bytes(os.urandom(128))
    (directory / "key").chmod(0o600)
    (directory / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={find_free_port()}
        SlurmdPort={find_free_port()}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        AuthInfo=socket={directory}/munge,cred_expire=10
        SlurmUser=root
        StateSaveLocation={directory}/state
        SlurmdSpoolDir={directory}/spool
        SlurmctldPidFile={directory}/slurmctld.pid
        SlurmdPidFile={directory}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=sched_interval=2
        SlurmdParameters=config_overrides
        NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
        PartitionName=all Nodes=ALL Default=YES State=UP
    """)
    variables = make_child_environment(SLURM_CONF=str(directory / "slurm.conf"), OMP_NUM_THREADS="1")
    files = [f"--{name}={directory}/{file}" for name, file in [("socket", "munge"), ("key-file", "key")]]
    files += [f"--{name}-file={directory}/munge.{name}" for name in ("pid", "seed")]
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]

    def run_slurm_command(*command):
        return subprocess.run(command, env=variables, capture_output=True, text=True).stdout.strip()

    try:
        wait_until((directory / "munge").exists, 10)
        daemons += [subprocess.Popen([name, "-D"], env=variables) for name in ("slurmctld", "slurmd")]
        wait_until(lambda: run_slurm_command("sinfo", "--noheader", "--format=%t") == "idle", 60)
        yield run_slurm_command, variables
    finally:
        run_slurm_command("scancel", "--partition=all")
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()


def test_jobs_resume_after_a_requeue_and_after_the_time_limit_warning(cluster, tmp_path):
    run_slurm_command, variables = cluster
    argv = (
        "--slurm --gpus 0 --cpus 1 --memory-gb 2 --scripts dreamerv3 --seeds 1 2 --env-ids gym/toy_envs:Counter-v0 --"
    )
    argv += " --preset debug --workers 1 --total-timesteps 6000 --eval-every 1000 --save-every 6000"
    command = [sys.executable, "tools/sweep.py", "--out", tmp_path, *argv.split()]
    sweep = subprocess.Popen(command, cwd=ROOT, env=variables)
    try:
        run_dirs = [tmp_path / f"gym-toy_envs-Counter-v0__dreamerv3__default__{seed}" for seed in (1, 2)]
        wait_until(lambda: all((x / "metrics.jsonl").exists() and read_metrics(x) for x in run_dirs))
        first, second = run_slurm_command("squeue", "--noheader", "--array", "--format=%i").split()
        run_slurm_command("scontrol", "requeue", first)  # as preemption does
        run_slurm_command("scancel", "--signal=USR2", second)  # as the approach of the time limit does
        assert sweep.wait(600) == 0
    finally:
        sweep.kill()
    for run_dir in run_dirs:
        log = (tmp_path / "logs" / f"{run_dir.name}.log").read_text()
        assert "Saved at step" in log
        assert "resumed at step" in log
        assert_logs_rise(run_dir, range(1000, 6001, 1000))


def test_a_run_that_fails_is_a_job_that_fails(cluster, tmp_path):
    run_slurm_command, variables = cluster
    argv = "--slurm --gpus 0 --cpus 2 --memory-gb 2 --scripts dreamerv3 --seeds 1 --env-ids gym/toy_envs:Raises-v0 --"
    command = [sys.executable, "tools/sweep.py", "--out", tmp_path, *argv.split(), "--preset", "debug"]
    assert subprocess.run(command, cwd=ROOT, env=variables, timeout=300).returncode == 1
    assert run_slurm_command("squeue", "--noheader", "--states=all", "--format=%T") == "FAILED"


def test_sbatch_options_give_a_valid_job_from_inside_another_job_and_a_rejection_is_one_line(cluster, tmp_path):
    run_slurm_command, variables = cluster
    variables |= {"SLURM_JOB_ID": "99", "SLURM_MEM_PER_NODE": "1000", "SLURM_CPU_BIND": "mask_cpu:0xF000"}
    argv = "--slurm --gpus 0 --cpus 1 --scripts dreamerv3 --seeds 1 --env-ids gym/toy_envs:Counter-v0"
    command = [sys.executable, "tools/sweep.py", "--out", tmp_path, *argv.split(), "--sbatch", "mem-per-cpu=2G"]
    flags = ["--", "--preset", "debug", "--workers", "0", "--total-timesteps", "60"]
    rejected = subprocess.run(
        [*command, "partition=x", *flags], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert rejected.stderr.startswith("error: sbatch rejected the job: ")
    assert len(rejected.stderr.splitlines()) == 1
    assert subprocess.run([*command, "exclusive", *flags], cwd=ROOT, env=variables, timeout=300).returncode == 0
    assert run_slurm_command("squeue", "--noheader", "--states=all", "--format=%T %m %h") == "COMPLETED 2G NO"
