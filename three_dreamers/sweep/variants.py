"""Parses --variants, and selects the flags that each script of a sweep accepts."""

import itertools
import math
import shlex
import sys
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from three_dreamers.commands import import_script
from three_dreamers.console import fail
from three_dreamers.sweep.grids import Grid

Flag = list[str]  # a flag's command-line arguments, such as ["--tau=0.5"] or ["--distractors", "camera", "colours"]

MAX_COMBINATIONS = 1000  # of one variant
DISTRACTION_FIELDS = ("backgrounds", "distraction", "distractors", "dynamic")


def get_fields(script: str) -> dict[str, Any]:
    """Return the type of each of `script`'s settings, by name."""
    return typing.get_type_hints(import_script(script).Args)


def get_field_name(argument: str, fields: Collection[str]) -> str | None:
    """Return the name in `fields` that `argument` sets, as in --tau=0.5 or no-amp, or None."""
    name = argument.lstrip("-").split("=")[0].split(".")[0].replace("-", "_")
    return next((candidate for candidate in (name, name.removeprefix("no_")) if candidate in fields), None)


def group_flags(argv: list[str]) -> list[Flag]:
    flags: list[Flag] = []
    for argument in argv:
        if argument.startswith("--") or not flags:
            flags.append([])
        flags[-1].append(argument)
    return flags


def parse_variant(variant: str, fields: Mapping[str, Any]) -> list[tuple[str, list[list[str]]]]:
    """Return each flag's name and its alternatives: "a=1,2 3 b" gives [("a", [["1"], ["2", "3"]]), ("b", [[]])].

    `fields` has the type of each setting. A token that names none is one more value of the flag before it.
    """
    lexer = shlex.shlex(variant, posix=True, punctuation_chars=",")
    lexer.whitespace_split = True
    lexer.commenters = ""
    flags: list[tuple[str, list[list[str]]]] = []
    takes_values = False
    for token in lexer:
        name, sign, value = token.lstrip("-").partition("=")
        starts_flag = token.startswith("--") or token == "default" or bool(get_field_name(token, fields))
        if takes_values and token in fields and fields.get(flags[-1][0].replace("-", "_")) == tuple[str, ...]:
            starts_flag = False  # in "init-parts=encoder projector", projector is a module and not --projector
        if takes_values and set(token) == {","}:
            flags[-1][1].extend([] for _ in token)
        elif takes_values and not (starts_flag and flags[-1][1][-1]):
            flags[-1][1][-1].append(token)
        elif token != "default":
            flags.append((name, [[value] if sign else []]))
            takes_values = bool(sign)
    return flags


def expand_variant(variant: str, fields: Mapping[str, Any]) -> list[list[Flag]]:
    """Return the flags of each combination of the comma-separated values in `variant`."""
    try:
        parsed = parse_variant(variant, fields)
    except ValueError as error:
        fail(f"--variants {variant}: {error}")
    if any("," in name or (len(alternatives) > 1 and [] in alternatives) for name, alternatives in parsed):
        fail(f"--variants {variant}: a comma must stand between two values, as in tau=0.5,1,2")
    if (count := math.prod(len(alternatives) for _, alternatives in parsed)) > MAX_COMBINATIONS:
        fail(f"--variants {variant} has {count:,} combinations; the limit is {MAX_COMBINATIONS:,}")
    choices = [[make_flag(name, values) for values in alternatives] for name, alternatives in parsed]
    return [list(combination) for combination in itertools.product(*choices)]


def make_flag(name: str, values: list[str]) -> Flag:
    return [f"--{name}={values[0]}"] if len(values) == 1 else [f"--{name}", *values]


def format_variant(flags: list[Flag]) -> str:
    """Return `flags` in the notation of --variants."""
    terms = [f"{name}={' '.join(values)}" if values else name for name, *values in flags]
    return " ".join(term.removeprefix("--") for term in terms) or "default"


def make_distracted_variant(clean_argv: list[str], flags: list[Flag]) -> dict[str, list[str]]:
    """Return the variant that adds `flags` to `clean_argv`, named after its backgrounds, which default to davis."""
    sources = ["=".join(flag).partition("=")[2] for flag in flags if get_field_name(flag[0], ["backgrounds"])]
    if not sources:
        return make_distracted_variant(clean_argv, [*flags, ["--backgrounds=davis"]])
    return {f"backgrounds={Path(sources[-1]).name}": [*clean_argv, *itertools.chain(*flags)]}


def list_variants(grid: Grid, script: str, flags: list[Flag], fields: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the command-line arguments of each of `script`'s variants in `grid`, by the variant's name.

    `flags` are those after --. `fields` has the settings of all scripts in the sweep; `script` gets only its own.
    """
    foreign_fields = fields.keys() - get_fields(script).keys()
    omitted: set[str] = set()

    def select_flags(candidates: list[Flag]) -> list[Flag]:
        omitted.update(flag[0].split("=")[0] for flag in candidates if get_field_name(flag[0], foreign_fields))
        return [flag for flag in candidates if not get_field_name(flag[0], foreign_fields)]

    distraction_flags = [flag for flag in flags if grid.paired and get_field_name(flag[0], DISTRACTION_FIELDS)]
    shared_flags = select_flags([flag for flag in flags if flag not in distraction_flags])
    variants = {}
    for variant in grid.variants:
        combinations = expand_variant(variant, fields)
        for own_flags in map(select_flags, combinations):
            name = variant if [own_flags] == combinations else format_variant(own_flags)
            variants[name] = [*grid.flags, *itertools.chain(*shared_flags, *own_flags)]
    if grid.paired:
        variants |= make_distracted_variant(variants["default"], distraction_flags)
    if omitted:
        print(f"{script} runs without {', '.join(sorted(omitted))}, which only other scripts have.", file=sys.stderr)
    return variants
