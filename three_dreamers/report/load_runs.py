"""Reads a tree of run directories: each run's evaluation returns, and the settings that determined them."""

import contextlib
import dataclasses
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import numpy as np

from three_dreamers.args import NAMED_BACKGROUNDS, OPERATIONAL_SETTINGS, RunArgs
from three_dreamers.config import METADATA_KEYS, Config, read_config
from three_dreamers.console import UserError
from three_dreamers.training.source import hash_sources, read_sources

Curve = dict[int, float]  # the evaluation return, by step
Curves = dict[tuple[str, str], Curve]  # by test condition and by the evaluating code's digest; "" is as in training
Score = Literal["training", "eval-backgrounds", "eval-only"]  # which evaluations to read
Exclusion = tuple[Path, str]  # a path, and why it is excluded
DataNames = dict[str, str]  # by digest, so that the same data has one name under any path

# Settings that do not affect what has been learned by a given step.
UNGROUPED_SETTINGS = OPERATIONAL_SETTINGS | {"seed", "env_id", "preset", "total_timesteps"}
UNGROUPED_SETTINGS |= {"eval_every", "eval_episodes", "eval_backgrounds"}
SCORE_ROWS = re.compile(rb'/return"|/updates": ?0')  # an evaluation, or a row from before the first update
LOSS_ROWS = re.compile(rb'"losses/total"')
DIGEST_LENGTH = 6  # characters that a report shows


@dataclasses.dataclass
class Run:
    """One run's returns under one test condition."""

    path: Path
    task: str
    seed: int
    settings: dict[str, Any]
    operational: list[str]  # the settings that its script marks as not affecting learning
    curve: Curve
    is_untrained: bool  # it had made no update by the scored step


def find_runs(root: Path) -> tuple[list[Path], list[Exclusion]]:
    """Return each run directory under `root` once, following symlinks, and the paths that can't be searched."""
    run_dirs = []
    errors: list[Exclusion] = []
    visited = set()
    walk = root.walk(on_error=lambda x: errors.append((Path(x.filename), "is unreadable.")), follow_symlinks=True)
    for directory, children, files in walk:
        if directory.resolve() in visited:
            children.clear()
            continue
        visited.add(directory.resolve())
        children.sort()
        errors += [(path, "is a broken symlink.") for name in files if not (path := directory / name).exists()]
        if {"config.json", "metrics.jsonl", "checkpoint.pt"} & set(files):
            run_dirs.append(directory)
    return run_dirs, errors


def read_metrics(run_dir: Path, pattern: re.Pattern[bytes]) -> list[dict[str, Any]]:
    """Return the rows of metrics.jsonl that match `pattern`. Parsing all rows would be most of a report's time."""
    rows = []
    with contextlib.suppress(FileNotFoundError), open(run_dir / "metrics.jsonl", "rb") as file:
        for line in filter(pattern.search, file):
            with contextlib.suppress(ValueError):  # a partially written line
                rows.append(json.loads(line))
    return rows


def get_data_name(path: str, digest: str | None, names: DataNames) -> str:
    if path in NAMED_BACKGROUNDS or digest is None:
        return path
    return names.setdefault(digest, f"{Path(path).name}#{digest[:DIGEST_LENGTH]}")


def read_curves(run_dir: Path, config: Config, rows: list[Config], score: Score, names: DataNames) -> Curves:
    if score == "eval-only":
        return read_eval_only_curves(run_dir, config, names)
    tag = "eval/return" if score == "training" else "eval_backgrounds/return"
    curve = {row["step"]: float(row[tag]) for row in rows if tag in row}
    if score == "training":
        return {("", ""): curve}
    if not config.get("eval_backgrounds"):
        return {}
    digest = config["history"][-1]["data"].get("eval_backgrounds")
    tested = config | {"backgrounds": get_data_name(config["eval_backgrounds"], digest, names)}
    return {(describe_test_condition(tested, config), ""): curve}


def read_eval_only_curves(run_dir: Path, config: Config, names: DataNames) -> Curves:
    """Pool the episodes of all evaluation seeds. Within a seed, use the record with the most episodes."""
    records = [json.loads(path.read_bytes()) for path in sorted(run_dir.glob("eval/score-*.json"))]
    returns: dict[tuple[str, str], dict[int, dict[int, list[float]]]] = defaultdict(dict)  # then by step and seed
    for record in sorted(records, key=lambda record: len(record["returns"])):
        settings = record["settings"]
        settings["backgrounds"] = get_data_name(settings["backgrounds"], record["data"].get("backgrounds"), names)
        flags = [f"{name}={value}" for name, value in record.get("operational", {}).items()]
        tested_on = " ".join([describe_test_condition(settings, config), *flags])
        by_seed = returns[tested_on, get_eval_digest(run_dir, config, record)].setdefault(record["step"], {})
        by_seed[settings["seed"]] = record["returns"]
    return {
        key: {step: float(np.concatenate([*steps[step].values()]).mean()) for step in sorted(steps)}
        for key, steps in returns.items()
    }


def get_eval_digest(run_dir: Path, config: Config, record: Config) -> str:
    """Return a digest of the code that made the --eval-only `record`, or "" if that is the training code or unknown."""
    starts = [start for start in config["history"] if start["step"] < record["step"]] or config["history"]
    if "code" in record and record["code"] != get_code_digest(run_dir, starts[-1]):
        return record["code"][:DIGEST_LENGTH]
    return record.get("source", "").partition("eval/source-")[2]  # present if only the environment's code differs


def get_code_digest(run_dir: Path, start: Config) -> str:
    return start.get("code") or hash_sources(read_sources(run_dir / start["source"]))


def describe_test_condition(tested: Config, trained: Config) -> str:
    """Name the test condition of an evaluation with the settings `tested`, of a run with the settings `trained`."""
    terms = [] if tested["backgrounds"] == "none" else [tested["backgrounds"]]
    distractors = tuple(name for name in tested["distractors"] if name != "videos" or tested["backgrounds"] != "none")
    if tested["distraction"] != "none" and distractors:
        terms.append(tested["distraction"])
        if not tested["dynamic"]:
            terms.append("static")
        if distractors != RunArgs.distractors:
            terms.append("+".join(distractors))
    if not terms:
        terms.append("clean")
    if tested["render_quality"] != trained["render_quality"]:
        terms.append(f"{tested['render_quality']} quality")
    if tested.get("eval_deterministic", False) != trained["eval_deterministic"]:
        terms.append("stochastic" if trained["eval_deterministic"] else "deterministic")
    return " ".join(terms)


def get_group_key(run_dir: Path, config: Config, steps: int, names: DataNames) -> dict[str, Any]:
    """Return the settings, data, precision and code digests that determined a run's first `steps` steps."""
    starts = [start for start in config["history"] if start["step"] < steps]
    digests = [get_code_digest(run_dir, start) for start in starts]
    settings = {key: value for key, value in config.items() if key not in METADATA_KEYS | UNGROUPED_SETTINGS}
    settings["train_ratio"] = float(settings["train_ratio"])
    for key, digest in starts[-1]["data"].items():
        if settings.get(key):
            settings[key] = get_data_name(settings[key], digest, names)
    return {
        "script": config["script"],
        **settings,
        "precision": "+".join(dict.fromkeys(str(start["precision"]) for start in starts)),
        "source": "+".join(dict.fromkeys(digest[:DIGEST_LENGTH] for digest in digests)),
        "env_source": "+".join(dict.fromkeys(start.get("env_code", "")[:DIGEST_LENGTH] for start in starts)),
        "steps": steps,
    }


def is_offline_run(run_dir: Path, config: Config) -> bool:
    if config["format"] == 1:  # it recorded no data digests, and every agent had an actor with this loss
        return any("losses/policy" not in row for row in read_metrics(run_dir, LOSS_ROWS))
    return any("recording" in start["data"] for start in config["history"])


def load_runs(root: Path, at: int | None, scores: tuple[Score, ...]) -> tuple[list[Run], list[Exclusion]]:
    """Return the runs under `root` with their settings up to step `at`, and the excluded paths."""
    names: DataNames = {}
    run_dirs, exclusions = find_runs(root)
    runs = []
    for run_dir in run_dirs:
        try:
            config = read_config(run_dir)
            steps = at or config["total_timesteps"]
            settings = get_group_key(run_dir, config, steps, names)
            rows = read_metrics(run_dir, SCORE_ROWS)
            curves = {score: read_curves(run_dir, config, rows, score, names) for score in scores}
            is_untrained = any(row.get("charts/updates") == 0 and row["step"] >= steps for row in rows)
        except (UserError, AttributeError, KeyError, TypeError, ValueError, OSError):
            exclusions.append((run_dir, "is not a readable run."))
            continue
        if is_offline_run(run_dir, config):
            exclusions.append((run_dir, "trained only its world model, as offline.py does, so its actor is untrained."))
            continue
        exclusions += [(run_dir, f"has no {score} score.") for score in scores if not curves[score]]
        task, seed = config["env_id"], config["seed"]
        operational = config.get("operational", [])
        for score in scores:
            for (tested_on, code), curve in curves[score].items():
                test = {"score": score, "tested_on": tested_on} if tested_on else {}
                if code:
                    test["eval_source"] = code
                runs.append(Run(run_dir, task, seed, settings | test, operational, curve, is_untrained))
    return runs, exclusions
