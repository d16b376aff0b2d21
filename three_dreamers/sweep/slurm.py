"""Submits a sweep's runs to Slurm as a job array, through submitit."""

import contextlib
import dataclasses
import importlib.util
import io
import os
import re
import shutil
import subprocess
import time
from typing import Any

from three_dreamers.console import fail, print_message
from three_dreamers.sweep import jobs as jobs_module
from three_dreamers.sweep.jobs import Job, is_job_finished

DEFAULT_PARALLEL = 256
POLL_SECONDS = 10
CLIENT_VARIABLES = ("SBATCH_", "SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")  # prefixes; set by the user, not by a job
RESERVED_OPTIONS = {"array", "error", "nodes", "ntasks", "ntasks_per_node", "output", "signal", "wrap"}
CONFLICTING_OPTIONS = {  # each default is dropped if --sbatch has one of these
    "mem": {"mem_per_cpu", "mem_per_gpu"},
    "gpus_per_node": {"gpus", "gpus_per_task", "gpus_per_socket"},
    "cpus_per_task": {"cpus_per_gpu"},
    "requeue": {"no_requeue"},
}


@dataclasses.dataclass(kw_only=True)
class SlurmOptions:
    partition: str | None = None
    """Slurm partition"""
    minutes: int = 240
    """Slurm time limit; a job that reaches it saves and is requeued"""
    cpus: int = 16
    """Slurm cores per run"""
    gpus: int = 1
    """Slurm GPUs per run"""
    memory_gb: int = 32
    """Slurm memory per run"""
    sbatch: tuple[str, ...] = ()
    """more sbatch options, which override those above, as in: account=mine mem-per-cpu=4G exclusive"""


def get_sbatch_options(options: SlurmOptions) -> dict[str, Any]:
    """Return the job's sbatch options, named with underscores as in submitit. True is an option with no value."""
    explicit: dict[str, Any] = {}
    for option in options.sbatch:
        name, _, value = option.removeprefix("--").partition("=")
        name = name.replace("-", "_")
        if not re.fullmatch(r"[a-z]\w+", name) or not value.isprintable():
            fail(f"--sbatch {option!r}: expected the long name of an option, as in account=mine or exclusive")
        if name in RESERVED_OPTIONS:
            fail(f"--sbatch {option}: the sweep sets this option itself")
        explicit[name] = value or True
    defaults = {
        "job_name": "sweep",
        "partition": options.partition,
        "ntasks_per_node": 1,  # with exclusive, srun would otherwise start the run once for every --cpus cores
        "cpus_per_task": options.cpus,
        "gpus_per_node": 0 if "gpu" in str(explicit.get("gres")) else options.gpus,
        "mem": f"{options.memory_gb}GB",
        "requeue": True,
    }
    dropped = {name for name, conflicts in CONFLICTING_OPTIONS.items() if conflicts & explicit.keys()}
    return {name: value for name, value in defaults.items() if value and name not in dropped} | explicit


def submit_jobs(jobs: list[Job], options: SlurmOptions, parallel: int | None) -> None:
    """Submit `jobs` as one array, and write the Slurm ID of each to its `id_file`."""
    import cloudpickle
    import submitit

    cloudpickle.register_pickle_by_value(jobs_module)  # the clone may not be importable on a node
    sbatch_options = get_sbatch_options(options)
    cpu_count = sbatch_options.get("cpus_per_task")
    executor = submitit.SlurmExecutor(jobs[0].id_file.parent, max_num_timeout=1000)
    executor.update_parameters(
        time=options.minutes,
        array_parallelism=parallel or DEFAULT_PARALLEL,
        srun_args=[f"--cpus-per-task={cpu_count}"] if cpu_count else [],  # Slurm 22.05 to 23.02 do not pass it to srun
        additional_parameters=sbatch_options,
    )
    client_variables = {name: value for name, value in os.environ.items() if name.startswith(CLIENT_VARIABLES)}
    try:
        with submitit.helpers.clean_env(), contextlib.redirect_stderr(io.StringIO()):  # it echoes sbatch's errors
            os.environ.update(client_variables)
            submitted: list[Any] = executor.submit_array(jobs)
    except (submitit.core.utils.FailedJobError, submitit.core.utils.FailedSubmissionError) as error:
        fail(f"sbatch rejected the job: {' '.join(str(error).split())}")
    for job, submission in zip(jobs, submitted, strict=True):
        job.id_file.write_text(submission.job_id)
    array = submitted[0].job_id.split("_")[0]
    print_message(f"Submitted as job {array}. It continues if this command is stopped; scancel {array} cancels it.")


def find_queued_jobs(jobs: list[Job]) -> list[Job]:
    """Return those of `jobs` that are pending or running. Retry while squeue fails, which says nothing about them."""
    job_ids = {job.run_dir: job.id_file.read_text() for job in jobs if job.id_file.exists()}
    arrays = ",".join({job_id.split("_")[0] for job_id in job_ids.values()})
    while arrays:
        command = ["squeue", "--noheader", "--array", "--format=%i", "--jobs", arrays]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0 or "Invalid job id" in result.stderr:
            queued = set(result.stdout.split())
            return [job for job in jobs if job_ids.get(job.run_dir) in queued]
        print_message(f"squeue failed, and is retried: {' '.join(result.stderr.split())}")
        time.sleep(POLL_SECONDS)
    return []


def run_on_slurm(jobs: list[Job], options: SlurmOptions, parallel: int | None) -> list[Job]:
    """Submit those of `jobs` that are not queued already, and wait for all. Return the jobs that failed."""
    if not (importlib.util.find_spec("submitit") and all(map(shutil.which, ("sbatch", "srun", "squeue")))):
        fail("--slurm needs sbatch, srun and squeue on the PATH, and submitit: pip install submitit")
    if adopted := find_queued_jobs(jobs):
        print_message(f"{len(adopted)} runs of an earlier sweep are still in the queue.")
    if submitted := [job for job in jobs if job not in adopted]:
        submit_jobs(submitted, options, parallel)
    while find_queued_jobs(jobs):
        time.sleep(POLL_SECONDS)
    unfinished = [job for job in adopted if not is_job_finished(job)]  # they may have had fewer --total-timesteps
    failed = [job for job in submitted if not is_job_finished(job)]
    return failed + (run_on_slurm(unfinished, options, parallel) if unfinished else [])
