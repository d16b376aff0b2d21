"""One run of a sweep as a process, and the local scheduler."""

import contextlib
import dataclasses
import fcntl
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from three_dreamers.commands import ROOT
from three_dreamers.console import print_message
from three_dreamers.hardware import get_cpu_count
from three_dreamers.migrations import migrate_checkpoint
from three_dreamers.signals import SignalHandler
from three_dreamers.training.checkpoint import is_finished


@dataclasses.dataclass
class Job:
    """One run. On Slurm it is pickled, so its methods use nothing from this project."""

    command: list[str]
    run_dir: Path
    total_timesteps: int
    root: Path = ROOT  # so that an example finds common.py in a clone that is not installed
    egl_probe: Path = Path(__file__).with_name("egl_device.py")

    @property
    def log(self) -> Path:
        return self.run_dir.parent / "logs" / f"{self.run_dir.name}.log"

    @property
    def id_file(self) -> Path:
        """Holds the ID of the run's latest Slurm job."""
        return self.log.parent / "slurm" / f"{self.run_dir.name}.id"

    def start_process(self, **variables: str) -> "subprocess.Popen[bytes]":
        environment = os.environ | variables
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(self.root)]))
        if environment.get("CUDA_VISIBLE_DEVICES"):  # render on the GPU that trains
            with contextlib.suppress(subprocess.TimeoutExpired):  # the run will report a driver that hangs
                command = [sys.executable, str(self.egl_probe)]
                probe = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
                if probe.stdout.strip():
                    environment["MUJOCO_EGL_DEVICE_ID"] = probe.stdout.strip()
        with open(self.log, "ab") as log:
            with contextlib.suppress(OSError):  # the process inherits this lock, and holds it until it exits
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return subprocess.Popen(
                self.command, env=environment, stdout=log, stderr=log, start_new_session=bool(variables),
                preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN),  # Slurm's warning is for submitit
            )  # fmt: skip

    def __call__(self) -> None:
        process = self.start_process()  # keep the reference: a discarded Popen reaps its child and its exit status
        self.pid = process.pid
        exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if exit_code in (128 + signal.SIGTERM, -signal.SIGTERM):
            time.sleep(300)  # preempted, not failed: Slurm is about to terminate this process and start it again
        if exit_code:  # so that Slurm records the job as FAILED
            raise RuntimeError(f"the run ended with exit code {exit_code}; see {self.log}")

    def checkpoint(self) -> Any:
        """submitit calls this shortly before the time limit: the run saves, and the job is queued again."""
        import submitit

        with contextlib.suppress(AttributeError, OSError):  # it may not have started, or have just exited
            os.kill(self.pid, signal.SIGTERM)
            os.waitpid(self.pid, 0)
        return submitit.helpers.DelayedSubmission(self)


def is_job_finished(job: Job) -> bool:
    """Memory-map the checkpoint, as reading and verifying the tensors of a whole sweep would take minutes."""
    try:
        checkpoint = torch.load(job.run_dir / "checkpoint.pt", map_location="cpu", mmap=True)
        return is_finished(migrate_checkpoint(checkpoint), job.total_timesteps)
    except Exception:  # not started yet, or unreadable, which the run will report in its log
        return False


def is_job_running(job: Job) -> bool:
    """Return whether a process holds the lock of the job's log, as one that a killed sweep left does, or of its run."""
    for path in (job.log, job.run_dir / ".lock"):
        try:
            with open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:  # it does not exist yet, or the file system has no locks
            continue
    return False


def get_slot_variables(parallel: int | None) -> list[dict[str, str]]:
    """Return the environment variables of each concurrent run: its number of threads, and its GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_count = torch.cuda.device_count()
    gpu_ids = visible.split(",")[:gpu_count] if visible else [str(index) for index in range(gpu_count)]
    slot_count = parallel or max(1, len(gpu_ids))
    thread_count = os.environ.get("OMP_NUM_THREADS") or str(max(1, get_cpu_count() // slot_count))
    slots = [{"OMP_NUM_THREADS": thread_count} for _ in range(slot_count)]
    for variables, gpu_id in zip(slots, itertools.cycle(gpu_ids)):
        variables["CUDA_VISIBLE_DEVICES"] = gpu_id
    return slots


def run_locally(jobs: list[Job], parallel: int | None) -> list[Job]:
    """Return the jobs that failed. A job that another process is running counts toward `parallel` until that exits."""
    slots = get_slot_variables(parallel)
    pending = sorted(jobs, key=is_job_running, reverse=True)
    adopted: list[Job] = []
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}  # by slot
    failed = []
    with SignalHandler().install("The runs are saving, and will then exit.") as signals:
        try:
            while (pending or running or adopted) and not signals.received:
                for job in [job for job in adopted if not is_job_running(job)]:
                    adopted.remove(job)
                    pending.insert(0, job)  # it resumes, or exits at once if it has finished
                for slot, variables in enumerate(slots):
                    if slot in running and running[slot][1].poll() is not None:
                        job, process = running.pop(slot)
                        if process.returncode:
                            failed.append(job)
                        print_message(f"{'failed' if process.returncode else 'finished':<8} {job.run_dir.name}")
                    while pending and slot not in running and is_job_running(pending[0]):
                        adopted.append(pending.pop(0))
                        print_message(f"waiting  {adopted[-1].run_dir.name}, which another process is running")
                    if pending and slot not in running and len(running) + len(adopted) < len(slots):
                        job = pending.pop(0)
                        running[slot] = job, job.start_process(**variables)
                time.sleep(0.1)
        finally:
            for _, process in running.values():
                process.terminate()
            clean_codes = 0, 128 + signal.SIGTERM, -signal.SIGTERM  # the last: terminated during start-up
            failed += [job for job, process in running.values() if process.wait() not in clean_codes]
        if signals.received:
            exceptions = [f"  but see {job.log}" for job in failed]
            exceptions += [f"  but another process continues {job.run_dir}" for job in adopted]
            sys.exit("\n".join(["Stopped, with the runs saved. The same command resumes them.", *exceptions]))
    return failed
