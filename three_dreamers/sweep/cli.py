"""Runs scripts x environments x variants x seeds, locally or on Slurm. Flags after -- are passed to every run."""

import dataclasses
import functools
import hashlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import common
from three_dreamers import cli
from three_dreamers.commands import SCRIPTS, import_script, read_options_and_flags
from three_dreamers.console import fail, ignore_broken_pipe, print_message
from three_dreamers.envs.dmc import check_task
from three_dreamers.envs.suites import require_dm_control
from three_dreamers.hardware import get_cpu_count
from three_dreamers.sweep.grids import GRIDS, Grid
from three_dreamers.sweep.jobs import Job, is_job_finished, run_locally
from three_dreamers.sweep.slurm import SlurmOptions, get_sbatch_options, run_on_slurm
from three_dreamers.sweep.variants import get_fields, group_flags, list_variants

RESERVED_FLAGS = {"--seed", "--env-id", "--run-dir", "--eval-only"}
MAX_LABEL_LENGTH = 80  # characters of a variant in a directory name
MAX_RUNS = 10_000
MAX_LOCAL_RUNS_PER_CORE = 4
LIMITS = dict(parallel=(1, MAX_RUNS), minutes=(1, 525_600), cpus=(1, 4096), gpus=(0, 64), memory_gb=(0, 100_000))


@dataclasses.dataclass
class Options(SlurmOptions):
    out: Path
    """the directory for the runs and their logs; a repeated sweep skips finished runs and resumes the rest"""
    grid: str | None = None
    """a paper's experiment, instead of --scripts and --variants: tasksense-table2, tasksense-figure3, ne-dmc,
    ne-rooms or ne-ablations"""
    scripts: tuple[str, ...] = ()
    """names or paths, forks included; by default all three"""
    env_ids: tuple[str, ...] = ()
    """by default the grid's, or cheetah_run"""
    variants: tuple[str, ...] = ()
    """each is flags without their dashes, and commas make a grid: default "tau=0.5,1,2 no-inverse-dynamics\""""
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)
    """one run each"""
    parallel: int | None = None
    """concurrent runs; by default one per GPU, one without a GPU, or 256 on Slurm"""
    dry_run: bool = False
    """print the commands and exit"""
    slurm: bool = False
    """submit a job array and wait for it"""


@functools.cache
def list_dmc_tasks() -> list[str]:
    """Query a subprocess with rendering disabled, because a login node may have no OpenGL."""
    require_dm_control()
    command = [sys.executable, "-c", "from dm_control import suite; print(*map('_'.join, suite.ALL_TASKS))"]
    return subprocess.run(command, env=os.environ | {"MUJOCO_GL": "off"}, capture_output=True, text=True).stdout.split()


def format_variant_label(variant: str) -> str:
    """Return `variant` as a directory name, with a hash if it had to be sanitized or truncated."""
    spaceless = variant.replace(" ", "_")
    label = re.sub(r"[^\w.=-]+", "-", spaceless)[:MAX_LABEL_LENGTH]
    return label if label == spaceless else label + hashlib.sha256(variant.encode()).hexdigest()[:6]


def get_resume_flags(args: common.Args, run_dir: Path) -> list[str]:
    """Return flags that override the mutable settings saved in `run_dir`, which a resume would otherwise keep."""
    if not (run_dir / "config.json").exists():
        return []
    saved = cli.read_settings(run_dir, type(args))
    overridden = cli.MUTABLE_ON_RESUME | args.get_operational_flags()
    mutable = overridden | cli.get_relocatable_settings(args, run_dir) | {"seed"}
    if args.obs_key is None:  # the run keeps the key that it detected
        mutable.add("obs_key")
    cli.check_unchanged(args, saved, mutable, run_dir)
    requested = {name: getattr(args, name) for name in sorted(overridden & saved.keys())}
    return cli.format_flags({name: value for name, value in requested.items() if value != saved[name]})


def select_grids(options: Options) -> list[Grid]:
    if not options.grid:
        grids = [Grid(options.scripts or SCRIPTS, ("cheetah_run",), options.variants or ("default",))]
    elif options.grid in GRIDS and not options.scripts and not options.variants:
        grids = GRIDS[options.grid]
    else:
        fail(f"--grid {options.grid}: expected one of {', '.join(GRIDS)}, and no --scripts or --variants")
    return [grid._replace(env_ids=options.env_ids or grid.env_ids) for grid in grids]


def plan_jobs(options: Options, argv: list[str]) -> list[Job]:
    """Return a job for every run, with the flags `argv`. Invalid flags are rejected here, before any run starts."""
    if options.slurm and options.gpus:
        argv = ["--device", "cuda", *argv]  # a job that was allocated a GPU must not fall back to the CPU
    flags = group_flags(argv)
    grids = select_grids(options)
    fields = {name: hint for grid in grids for script in grid.scripts for name, hint in get_fields(script).items()}
    jobs: dict[Path, Job] = {}
    for grid in grids:
        for script in grid.scripts:
            variants = list_variants(grid, script, flags, fields)
            if len(jobs) + len(variants) * len(grid.env_ids) * len(options.seeds) > MAX_RUNS:
                fail(f"--scripts x --env-ids x --variants x --seeds must give at most {MAX_RUNS:,} runs")
            for env_id in grid.env_ids:
                jobs |= {job.run_dir: job for job in plan_task_jobs(options, script, env_id, variants)}
    return list(jobs.values())


def plan_task_jobs(options: Options, script: str, env_id: str, variants: dict[str, list[str]]) -> Iterator[Job]:
    """Yield the jobs of `script` on `env_id`, for each of `variants` and each seed."""
    parsed: dict[str, common.Args] = {}
    for variant, argv in variants.items():
        if reserved := RESERVED_FLAGS & {argument.split("=")[0].replace("_", "-") for argument in argv}:
            fail(f"the sweep sets {', '.join(sorted(reserved))} itself; use --seeds, --env-ids and --out")
        argv = ["--env-id", env_id, *argv]
        args = common.parse(import_script(script).Args, argv)
        if options.grid and (same := [name for name, other in parsed.items() if other == args]):
            fail(f"--grid {options.grid}: the flags after -- make its variants {same[0]} and {variant} identical")
        parsed[variant] = args
        path = cli.get_script_path(type(args))
        if args.suite == "dm_control":
            check_task(args.env_id, list_dmc_tasks())
        for seed in options.seeds:
            dataclasses.replace(args, seed=seed).check()
            name = "__".join([args.env_name, path.stem, format_variant_label(variant), str(seed)])
            run_dir = options.out.expanduser().resolve() / name
            command = [sys.executable, str(path), *argv, *get_resume_flags(args, run_dir)]
            yield Job([*command, "--seed", str(seed), "--run-dir", str(run_dir)], run_dir, args.total_timesteps)


@ignore_broken_pipe()
def main() -> None:
    options, flags = read_options_and_flags(Options, __doc__, LIMITS)
    max_local_runs = MAX_LOCAL_RUNS_PER_CORE * get_cpu_count()
    if options.parallel and options.parallel > max_local_runs and not options.slurm:
        fail(f"--parallel must be at most {max_local_runs} on this machine, not {options.parallel}")
    get_sbatch_options(options)  # so that --dry-run validates --sbatch too
    runs = plan_jobs(options, flags)
    if options.dry_run:
        return print(*(shlex.join(job.command) for job in runs), sep="\n")
    jobs = [job for job in runs if not is_job_finished(job)]
    print_message(f"{len(runs)} runs, {len(runs) - len(jobs)} of them finished already.")
    if jobs:
        try:
            jobs[0].log.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            fail(f"--out {options.out} can't be written: {error.strerror}")
        failed = run_on_slurm(jobs, options, options.parallel) if options.slurm else run_locally(jobs, options.parallel)
        if failed:
            sys.exit("\n".join([f"{len(failed)} of {len(runs)} runs failed:", *(f"  {job.log}" for job in failed)]))
