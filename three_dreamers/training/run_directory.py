"""A run directory: its lock, and the record of each start in config.json and source/."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import os
import shlex
import sys
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from three_dreamers.cli import MUTABLE_ON_RESUME, get_script_path
from three_dreamers.config import FORMAT, MACHINE_KEYS, Config, read_config, to_json
from three_dreamers.console import fail, format_flag, print_message
from three_dreamers.files import atomic_write, lock_file
from three_dreamers.training import source

if TYPE_CHECKING:
    from common import Args

PACKAGES = ("torch", "dm_control", "mujoco", "numpy", "tyro", "tensorboard")  # whose versions are recorded


class RunDirectory:
    """Locks an existing directory immediately, and creates a new one in record_start. cleanup releases the lock."""

    def __init__(self, args: Args, cleanup: contextlib.ExitStack) -> None:
        self.args = args
        self.settings: Config = to_json(args)  # before a fork adjusts any
        self.cleanup = cleanup
        self.script = get_script_path(type(args))
        name = "__".join([args.env_name, self.script.stem, str(args.seed), uuid.uuid4().hex[:8]])
        self.path = args.run_dir or Path("runs", name)
        self.existed = self.path.exists()
        self.has_checkpoint = self.existed and self.lock()
        self.history: list[Config] = read_config(self.path)["history"] if self.has_checkpoint else []
        self.digests: dict[str, str] = dict(self.history[-1]["data"]) if self.history else {}  # of its data, by setting

    def lock(self) -> bool:
        """Validate and lock the directory. Return whether it has a checkpoint."""
        names = {path.name for path in self.path.iterdir() if not path.name.startswith(".")}
        if "config.json" not in names and "checkpoint.pt" in names:
            fail(f"--run-dir {self.path} has a checkpoint.pt, but its config.json is missing")
        if "config.json" not in names and names - {"config.json.partial"}:
            fail(f"--run-dir {self.path} holds other files and no run; pass a new or empty directory")
        if not lock_file(self.cleanup.enter_context((self.path / ".lock").open("a")), wait=False):
            fail(f"--run-dir {self.path} is in use by another process")
        if "checkpoint.pt" not in names and "metrics.jsonl" in names:
            fail(f"--run-dir {self.path} has results but no checkpoint.pt to resume from; use a new --run-dir")
        return "checkpoint.pt" in names

    def check_digest(self, setting: str, digest: str) -> None:
        """Record the digest of setting's images. Raise UserError if an earlier start recorded another."""
        if self.digests.setdefault(setting, digest) != digest:
            flag = f"{format_flag(setting)} {getattr(self.args, setting)}"
            fail(f"{flag} does not hold the images that {self.path} was started with")

    def record_start(self, step: int, machine: Config, parameter_count: int) -> None:
        """Append this start to config.json's history, replacing the earlier starts that saved no later step."""
        if not self.existed:
            self.path.mkdir(parents=True, exist_ok=True)
            if self.lock():
                fail(f"--run-dir {self.path} was just created by another process")
        history = [start for start in self.history if start["step"] < step]

        script_sources = source.collect_sources(self.script)
        env_sources = source.collect_imports(filter(None, [self.args.env_module]))
        sources = script_sources | env_sources
        source_name = history[-1]["source"] if history else "source"
        changed = source.read_sources(self.path / source_name) != sources
        if changed and history:
            source_name = f"source-from-step-{step}"
            print_message(f"The code has changed since this run started; {source_name}/ has the new version.")

        versions = {"python": sys.version.split()[0]} | {name: importlib.metadata.version(name) for name in PACKAGES}
        start = {"step": step, **machine, "data": self.digests, "versions": versions, "source": source_name}
        start |= {"code": source.hash_sources(script_sources), "env_code": source.hash_sources(env_sources)}
        history.append(start)
        config = {"format": FORMAT, "script": self.script.stem, **self.settings, "parameters": parameter_count}
        config |= {key: history[0][key] for key in MACHINE_KEYS} | {"history": history}
        config["operational"] = sorted(self.args.get_operational_flags())
        if changed and len(history) > 1:  # on a resume, the history must never name an incomplete directory
            source.write_sources(self.path / source_name, sources)
        with atomic_write(self.path / "config.json") as file:
            file.write(json.dumps(config, indent=2).encode())
        if changed and len(history) == 1:  # in a new run, config.json comes first, as lock() rejects other files
            source.write_sources(self.path / source_name, sources)

    def format_resume_hint(self) -> str:
        if "recording" in self.digests:
            return f"To resume, repeat the offline.py command with --run-dir {shlex.quote(str(self.path))}"
        if not self.script.is_file():
            return f"To resume, set run_dir to {self.path}"
        module = getattr(sys.modules["__main__"].__spec__, "name", "")
        as_module = module.rpartition(".")[2] == self.script.stem
        program = ["-m", module] if as_module else [os.path.relpath(self.script)]
        return f"Resume with: {shlex.join(['python', *program, '--run-dir', str(self.path)])}"


def check_config_unedited(run_dir: Path, trained_settings: Config) -> None:
    """Raise UserError if config.json differs from trained_settings, the checkpoint's, in what affects learning."""
    config = read_config(run_dir)
    relocatable = config["history"][-1]["data"].keys() & {"backgrounds", "eval_backgrounds"}
    mutable = {*MUTABLE_ON_RESUME, *config.get("operational", ()), *relocatable}
    for name, value in trained_settings.items():
        if name not in mutable and name in config and config[name] != value:
            fail(
                f"{run_dir}/config.json has {name} = {config[name]}, but the run was trained with {value}; restore "
                f"that value. To change it, start a new run with --init-from {run_dir}"
            )
