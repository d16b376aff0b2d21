"""Reading a run's config.json, and converting settings to and from JSON."""

import dataclasses
import enum
import json
import types
import typing
from pathlib import Path
from typing import Any

from three_dreamers.console import fail
from three_dreamers.migrations import migrate_config

Config = dict[str, Any]

FORMAT = 3  # of a run directory
MACHINE_KEYS = ("hardware", "precision", "renderer", "versions")  # of the first start; history has every start's
METADATA_KEYS = {
    "format",
    "script",
    "parameters",
    "history",
    "operational",
    *MACHINE_KEYS,
}  # not settings


def read_config(run_dir: Path) -> Config:
    """Return run_dir's config.json, migrated if its format is an earlier one."""
    try:
        config = json.loads((run_dir / "config.json").read_bytes())
        if config["format"] > FORMAT:
            fail(f"{run_dir} has format {config['format']}, and this version reads up to {FORMAT}; upgrade it")
        return migrate_config(config)
    except (OSError, ValueError, KeyError, TypeError) as error:
        fail(f"{run_dir} has no readable config.json of a run ({error!r})")


def to_json(value: object) -> Any:
    """Convert value, a setting or a dataclass of settings, to JSON's types."""
    if dataclasses.is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, dict):
        return {str(to_json(key)): to_json(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(to_json, value))
    if isinstance(value, list | tuple):
        return list(map(to_json, value))
    if value is None or isinstance(value, str | int | float):
        return value
    return str(value)


def from_json(value: Any, annotation: Any) -> Any:
    """Invert to_json, for a value whose field has this type annotation."""
    origin = typing.get_origin(annotation) or annotation
    type_args = typing.get_args(annotation)
    if value is None or origin is Any:
        return value
    if origin is typing.Literal:
        return next((choice for choice in type_args if to_json(choice) == value), value)
    if origin in (typing.Union, types.UnionType):
        for choice in type_args:
            try:
                if to_json(restored := from_json(value, choice)) == value:
                    return restored
            except (TypeError, ValueError, KeyError):
                continue
        return value
    if dataclasses.is_dataclass(origin):
        annotations = typing.get_type_hints(origin)
        return annotation(**{name: from_json(item, annotations[name]) for name, item in value.items()})
    if issubclass(origin, enum.Enum):
        return origin[value]
    if issubclass(origin, dict):
        key_type, item_type = type_args or (Any, Any)
        return {from_json(key, key_type): from_json(item, item_type) for key, item in value.items()}
    if isinstance(value, list):
        fixed_length = origin is tuple and type_args and ... not in type_args
        item_types = type_args if fixed_length else [type_args[0] if type_args else Any] * len(value)
        items = [from_json(item, item_type) for item, item_type in zip(value, item_types, strict=True)]
        return origin(items) if origin in (list, set, frozenset) else tuple(items)
    if isinstance(value, str):  # a Path, or any other type that was stored as a string
        return origin(value)
    return value
