"""Shared by the commands: option parsing, and importing a script by name."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import tyro

from three_dreamers.console import fail, format_flag
from three_dreamers.hardware import get_host_memory

Limits = Mapping[str, tuple[float, float]]  # each numeric option's minimum and maximum

MAX_MEMORY_FRACTION = 0.8
SCRIPTS = ("dreamerv3", "tasksense", "ne_dreamer")
PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE.parent  # contains common.py and the scripts: the clone, or site-packages
EXAMPLES = PACKAGE / "examples" if (PACKAGE / "examples").is_dir() else ROOT / "examples"  # a wheel, or a clone


def read_options[Options](
    cls: type[Options], description: str | None, limits: Limits, argv: list[str] | None = None
) -> Options:
    """Parse `argv` into `cls`. Raise UserError for an option outside its `limits`, which --help also lists."""
    ranges = {name: f"from {low:,} to {high:,}" for name, (low, high) in limits.items()}
    summary = "; ".join(f"{format_flag(name)} {text}" for name, text in ranges.items())
    options = tyro.cli(cls, args=argv, description=f"{description}\n\nLimits: {summary}" if limits else description)
    for name, (low, high) in limits.items():
        if (value := getattr(options, name)) is not None and not low <= value <= high:
            fail(f"{format_flag(name)} must be {ranges[name]}, not {value}")
    return options


def read_options_and_flags[Options](
    cls: type[Options], description: str | None, limits: Limits
) -> tuple[Options, list[str]]:
    """Return the command's own options, and the script flags that follow --."""
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    return read_options(cls, description, limits, sys.argv[1:split]), sys.argv[split + 1 :]


def check_memory(byte_count: float, flags: str) -> None:
    """Raise UserError if `flags` would keep more than MAX_MEMORY_FRACTION of this machine's memory in use."""
    limit = MAX_MEMORY_FRACTION * get_host_memory()
    if byte_count > limit:
        limit_text = f"{limit / 1e9:,.1f} GB, {MAX_MEMORY_FRACTION:.0%} of this machine's memory"
        fail(f"{flags} needs {byte_count / 1e9:,.1f} GB; the limit is {limit_text}")


def find_script(name: str) -> Path | None:
    """Resolve a script's name or path, in the working directory or among the project's scripts and examples."""
    file = Path(name.removesuffix(".py") + ".py").expanduser()
    candidates = file, ROOT / file, EXAMPLES.parent / file, EXAMPLES / file
    return next((path.resolve() for path in candidates if path.is_file()), None)


def import_script(name: str) -> ModuleType:
    path = find_script(name) or fail(f"there is no script {name} in the working directory or in {ROOT}")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = importlib.import_module(path.stem)
    if Path(module.__file__ or "").resolve() != path:
        fail(f"{path} has the same module name as {module.__file__}; rename it")
    return module
