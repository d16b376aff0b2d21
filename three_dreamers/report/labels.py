"""Names a report's columns by the settings that distinguish them: an exact key, and a short label."""

import re
from collections.abc import Sequence
from typing import Any

import common
from tasksense import FOCUS_DEFAULTS
from three_dreamers.args import LAPTOP_CARTPOLE, PRESETS
from three_dreamers.commands import import_script
from three_dreamers.config import to_json
from three_dreamers.files import hash_contents
from three_dreamers.report.columns import Column
from three_dreamers.report.load_runs import DIGEST_LENGTH

TITLES = {"dreamerv3": "DreamerV3", "tasksense": "TaskSense", "ne_dreamer": "NE-Dreamer"}
TITLES |= {"dreamerpro": "DreamerPro", "drqv2": "DrQ-v2"}
TRAINING_CONDITION = ("backgrounds", "distraction", "dynamic", "distractors")
CONDITION_SETTINGS = (*TRAINING_CONDITION, "tested_on", "score", "eval_source")  # the rest are the method's
ALWAYS_NAMED = ("tested_on", "eval_source", "focus")  # without these, a score could be mistaken for another experiment
MAX_LABEL_SETTINGS = 3  # of the method
LAPTOP_LABELS = {"laptop": PRESETS["laptop"], "laptop for cartpole": PRESETS["laptop"] | LAPTOP_CARTPOLE}


def get_defaults(script: str) -> dict[str, Any]:
    return to_json(import_script(script).Args() if script in TITLES else common.Args())


def find_differences(settings: dict[str, Any], others: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the `settings` that differ both from their default and from one of `others`."""
    defaults = get_defaults(settings["script"])
    same_script = [other for other in others if other["script"] == settings["script"]]

    def is_distinctive(key: str) -> bool:
        if key in defaults and defaults[key] == settings[key]:
            return False
        if key in ALWAYS_NAMED or any(other.get(key) != settings[key] for other in same_script):
            return True
        return key != "source" and any(other.get(key, settings[key]) != settings[key] for other in others)

    return {key: value for key, value in settings.items() if key != "script" and is_distinctive(key)}


def format_setting(key: str, value: Any) -> str:
    name = key.replace("_", " ")
    if isinstance(value, bool):
        return name if value else {"dynamic": "static"}.get(key, f"no {name}")
    text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
    text = re.sub(r"^[/~.].*/(?=.)", "", text)  # keep only the last component of a path
    text = re.sub(rf"(?<=.)#[0-9a-f]{{{DIGEST_LENGTH}}}\b", "", text)
    if key in CONDITION_SETTINGS:
        text = re.sub(r"^davis\b", "DAVIS", text).replace(":val", " val")
        return f"tested on {text}" if key == "tested_on" else text
    return f"{name} {text}"


def describe_method(settings: dict[str, Any], changed: dict[str, Any]) -> list[str]:
    """Return label terms for the `changed` settings. The laptop preset and --focus replace those that they imply."""
    method = {key: value for key, value in changed.items() if key not in CONDITION_SETTINGS}
    terms = []
    for label, values in LAPTOP_LABELS.items():
        preset = {key: value for key, value in values.items() if key in settings and key != "focus"}
        if "size" in method and preset.items() <= settings.items():
            terms.append(label)
            method = {key: value for key, value in method.items() if key not in preset and key != "steps"}
    if method.pop("focus", False):
        terms.append("focus")
        method = {key: value for key, value in method.items() if (key, value) not in FOCUS_DEFAULTS.items()}
    terms += [format_setting(key, value) for key, value in method.items()]
    if len(terms) > MAX_LABEL_SETTINGS:
        terms[MAX_LABEL_SETTINGS:] = [f"{len(terms) - MAX_LABEL_SETTINGS} more"]
    return terms


def format_label(settings: dict[str, Any], changed: dict[str, Any]) -> str:
    title = TITLES.get(settings["script"], settings["script"])
    trained_on = " ".join(format_setting(key, changed[key]) for key in TRAINING_CONDITION if key in changed)
    tested_on = format_setting("tested_on", changed["tested_on"]) if "tested_on" in changed else ""
    if "eval_source" in changed:
        tested_on += f" with code {changed['eval_source']}"
    return ", ".join(filter(None, [title, trained_on, *describe_method(settings, changed), tested_on]))


def name_columns(columns: list[Column], renames: Sequence[str] = ()) -> None:
    """Set each column's key and label, and sort `columns`. Duplicate labels get a digest of their keys."""
    for column in columns:
        changed = find_differences(column.settings, [other.settings for other in columns])
        column.key = " ".join([column.settings["script"], *(f"{key}={value}" for key, value in changed.items())])
        column.label = format_label(column.settings, changed)
    labels = [column.label for column in columns]
    for column in columns:
        if labels.count(column.label) > 1:
            column.label += f" #{hash_contents([column.key.encode()])[:DIGEST_LENGTH]}"
    columns.sort(key=lambda column: (column.settings.get("backgrounds") != "none", column.key))
    rename_columns(columns, renames)


def rename_columns(columns: list[Column], renames: Sequence[str]) -> None:
    """Apply each "LABEL=NEW" in `renames`. Either side may contain =, so split after the longest matching label."""
    by_label = {column.label: column for column in columns}
    for rename in renames:
        splits = [(rename[: sign.start()].strip(), rename[sign.end() :].strip()) for sign in re.finditer("=", rename)]
        matches = [(old, new) for old, new in splits if old in by_label and new]
        if not matches:
            common.fail("\n  ".join([f'--rename takes "LABEL=NEW", not "{rename}"; the labels are:', *by_label]))
        old, new = matches[-1]
        by_label[old].label = new
    if len({column.label for column in columns}) < len(columns):
        common.fail("--rename gives two columns the same label")
