"""The lines that a run prints at its start."""

from __future__ import annotations

from typing import TYPE_CHECKING

from three_dreamers.console import print_message

if TYPE_CHECKING:
    from common import Args


def print_summary(args: Args, machine: dict[str, str], lines: dict[str, str]) -> None:
    """Print machine's properties, then lines, then args's distraction level and preset."""
    summary = {"device": machine["hardware"], "precision": machine["precision"], "renderer": machine["renderer"]}
    summary |= lines
    if args.distraction != "none":
        motion = "dynamic" if args.dynamic else "static"
        summary["distraction"] = f"{args.distraction}, {motion}: {', '.join(args.distractors)}"
    if args.preset != "paper":
        changes = [f"{name}={value}" for name, value in args.preset_defaults().items() if vars(args)[name] == value]
        summary["preset"] = f"{args.preset}: {' '.join(changes)}"
    print_message("\n".join(f"{name:<11} {text}" for name, text in summary.items()))
    if args.preset == "paper" and machine["hardware"].startswith("cpu") and args.size != "1m":
        print_message("A run of the paper's size takes days on a CPU; use --preset laptop there.")
