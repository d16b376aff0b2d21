"""Runs a command or an example by name, in a clone or from a wheel: python -m three_dreamers report runs/mine"""

import importlib
import runpy
import sys

from three_dreamers.commands import EXAMPLES

COMMANDS = {
    "attention": "three_dreamers.probes.attention",
    "benchmark": "three_dreamers.benchmark",
    "figure2": "three_dreamers.probes.figure2",
    "memory": "three_dreamers.probes.memory",
    "offline": "three_dreamers.probes.offline",
    "pose": "three_dreamers.probes.pose",
    "posthoc_decoder": "three_dreamers.probes.posthoc_decoder",
    "record": "three_dreamers.probes.record",
    "report": "three_dreamers.report.cli",
    "sweep": "three_dreamers.sweep.cli",
}
REPORT_PACKAGES = "matplotlib scipy pylatexenc"
OPTIONAL_PACKAGES = {"sklearn": "scikit-learn"} | dict.fromkeys(REPORT_PACKAGES.split(), REPORT_PACKAGES)  # by module


def run_command(name: str) -> None:
    try:
        module = importlib.import_module(COMMANDS[name])
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        sys.exit(f"error: {name} needs {error.name}: pip install {OPTIONAL_PACKAGES[error.name]}")
    module.main()


if __name__ == "__main__":
    examples = {path.stem: path for path in sorted(EXAMPLES.glob("*.py"))}
    names = [*COMMANDS, *examples]
    if len(sys.argv) < 2 or sys.argv[1] not in names:
        sys.exit(f"usage: python -m three_dreamers NAME [FLAGS], where NAME is one of {', '.join(names)}")
    del sys.argv[0]
    if sys.argv[0] in COMMANDS:
        run_command(sys.argv[0])
    else:
        sys.path.insert(0, str(EXAMPLES))  # as Python does for a script
        runpy.run_path(str(examples[sys.argv[0]]), run_name="__main__")
