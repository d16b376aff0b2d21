"""Parsing a script's flags, and merging them with the preset or with the settings of the run that they resume."""

import dataclasses
import re
import sys
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import tyro

from three_dreamers.args import NAMED_BACKGROUNDS, OPERATIONAL_SETTINGS, VALIDATION_SUFFIX, RunArgs
from three_dreamers.config import METADATA_KEYS, from_json, read_config, to_json
from three_dreamers.console import fail, format_flag
from three_dreamers.envs.suites import get_suite_defaults
from three_dreamers.hardware import list_devices

MUTABLE_ON_RESUME = OPERATIONAL_SETTINGS | {"total_timesteps"}
DISTRACTION_SETTINGS = ("backgrounds", "distraction", "distractors", "dynamic", "render_quality")
MUTABLE_ON_EVAL = {*DISTRACTION_SETTINGS, "seed", "eval_episodes", "eval_backgrounds", "eval_deterministic"}


def parse[Args: RunArgs](args_class: type[Args], argv: Sequence[str] | None = None) -> Args:
    """Parse argv. Explicit flags override a resumed run's settings, or else the preset's and the suite's defaults."""
    if reserved := METADATA_KEYS & {field.name for field in dataclasses.fields(args_class)}:
        fail(f"config.json reserves the key {', '.join(sorted(reserved))}; give the flag another name")
    explicit = parse_explicit_flags(args_class, sys.argv[1:] if argv is None else argv)
    args = make_args(args_class, explicit)
    if args.run_dir and (args.run_dir / "config.json").exists():
        args = merge_saved_settings(args_class, explicit, args.run_dir)
    elif args.eval_only:
        fail("--eval-only needs the --run-dir of a saved run")
    else:
        defaults = get_suite_defaults(args) | args.preset_defaults()
        args = make_args(args_class, defaults | explicit)
        args = make_args(args_class, defaults | args.implied_defaults() | explicit)
    args.check()
    return args


def parse_explicit_flags(args_class: type[RunArgs], argv: Sequence[str]) -> dict[str, Any]:
    """Return the settings that argv names, including those that it sets to their default."""
    defaults = args_class()
    parsed = tyro.cli(args_class, args=argv, default=defaults, description=sys.modules[args_class.__module__].__doc__)
    flags = {re.split(r"[=.]", argument)[0].replace("_", "-") for argument in argv}
    explicit = {}
    for name in (field.name for field in dataclasses.fields(args_class) if field.init):
        if flags & {format_flag(name), format_flag(f"no_{name}")} or getattr(parsed, name) != getattr(defaults, name):
            explicit[name] = getattr(parsed, name)
    return explicit


def make_args[Args: RunArgs](args_class: type[Args], values: Mapping[str, Any]) -> Args:
    """Construct args_class from values, with task names and paths in canonical form."""
    args = args_class(**values)
    args.distractors = tuple(name for name in RunArgs.distractors if name in args.distractors)
    if args.suite == "dm_control":
        args.env_id = normalize_dmc_task(args.env_id)
    args.backgrounds = resolve_backgrounds(args.backgrounds)
    if args.eval_backgrounds is not None:
        args.eval_backgrounds = resolve_backgrounds(args.eval_backgrounds, "--eval-backgrounds")
    if args.run_dir:
        args.run_dir = args.run_dir.expanduser()
    if args.init_from:
        args.init_from = args.init_from.expanduser().resolve()
        if args.init_from.name == "checkpoint.pt":
            args.init_from = args.init_from.parent
    return args


def merge_saved_settings[Args: RunArgs](args_class: type[Args], explicit: dict[str, Any], run_dir: Path) -> Args:
    """Return run_dir's settings, overridden by explicit. Raise UserError for one that must not change."""
    saved = read_settings(run_dir, args_class)
    args = make_args(args_class, saved | explicit)
    mutable = MUTABLE_ON_RESUME | args.get_operational_flags()
    if args.eval_only:
        defaults: dict[str, object] = {
            "backgrounds": get_eval_only_backgrounds(args, args_class(**saved)),
            "eval_backgrounds": None,
        }
        if args.distraction == "none":
            defaults |= {"distractors": RunArgs.distractors, "dynamic": True}
        args = make_args(args_class, saved | defaults | explicit)
        mutable |= MUTABLE_ON_EVAL
    check_unchanged(args, saved, mutable | get_relocatable_settings(args, run_dir), run_dir)
    return args


def get_eval_only_backgrounds(args: RunArgs, trained: RunArgs) -> str:
    """Return --eval-only's default --backgrounds. A level's videos are added or removed with its videos distractor."""
    if args.uses_distractor("videos"):
        return "davis" if trained.backgrounds == "none" else trained.backgrounds
    return "none" if trained.uses_distractor("videos") else trained.backgrounds


def resolve_backgrounds(value: str, flag: str = "--backgrounds") -> str:
    source = value.removesuffix(":train").removesuffix(VALIDATION_SUFFIX)
    if not source:
        fail(f"{flag} is empty")
    if source not in NAMED_BACKGROUNDS:
        source = str(Path(source).expanduser().resolve())
    return source + VALIDATION_SUFFIX if value.endswith(VALIDATION_SUFFIX) else source


def normalize_dmc_task(env_id: str) -> str:
    """Convert other libraries' spellings of a dm_control task, such as dmc_cheetah_run or cheetah-run."""
    name = re.sub(r"[-/: ]", "_", env_id.strip().lower())
    name = re.sub(r"^(dmc|dm_control)_|_v0$", "", name)
    name = re.sub(r"^cup_", "ball_in_cup_", name)
    return name.replace("_cmu_", "_CMU_")


def get_relocatable_settings(args: RunArgs, run_dir: Path) -> set[str]:
    """Return the background settings whose path may change, because run_dir has a digest of their contents."""
    hashed = read_config(run_dir)["history"][-1]["data"].keys() & {"backgrounds", "eval_backgrounds"}
    return {name for name in hashed if getattr(args, name) not in (None, "none", "synthetic")}


def check_unchanged(args: RunArgs, saved: Mapping[str, object], mutable: Collection[str], path: Path) -> None:
    """Raise UserError if args differs from saved, the settings stored at path, in a setting that is not mutable."""
    for name, value in saved.items():
        if name not in mutable and to_json(getattr(args, name)) != to_json(value):
            fail(f"{format_flag(name)} is {value} in {path}, not {getattr(args, name)}; omit it, or use another path")


def read_settings(run_dir: Path, args_class: type[RunArgs]) -> dict[str, Any]:
    """Return run_dir's settings, converted to the types of args_class's fields."""
    config = read_config(run_dir)
    script = get_script_path(args_class).stem
    if config["script"] != script:
        fail(f"--run-dir {run_dir} was made by {config['script']}.py, not {script}.py")
    names = {field.name for field in dataclasses.fields(args_class)} - {"run_dir", "eval_only"}
    if config["device"] not in list_devices():  # the run has moved to another machine
        names.remove("device")
    annotations = typing.get_type_hints(args_class)
    return {name: from_json(value, annotations[name]) for name, value in config.items() if name in names}


def get_script_path(args_class: type[RunArgs]) -> Path:
    """A run is named after the file that defines its args_class. An interactive session has none."""
    return Path(getattr(sys.modules[args_class.__module__], "__file__", "notebook.py"))


def format_flags(values: Mapping[str, object]) -> list[str]:
    """Return the command-line arguments that set values."""
    argv = []
    for name, value in values.items():
        if isinstance(value, bool):
            argv.append(format_flag(name if value else f"no_{name}"))
        elif isinstance(value, tuple | list):
            argv += [format_flag(name), *map(str, to_json(value))]
        else:
            argv.append(f"{format_flag(name)}={to_json(value)}")
    return argv


def check_own_args_class(args_class: type[RunArgs], *classes: object) -> None:
    """Raise UserError if the main script defines one of classes but imports args_class, which names the run."""
    module = args_class.__module__
    main_is_file = hasattr(sys.modules["__main__"], "__file__")
    if main_is_file and module != "__main__" and any(cls.__module__ == "__main__" for cls in classes if cls):
        fail(f"this variant would be logged as {module}; give it its own `class Args({module}.Args)`")
