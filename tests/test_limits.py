"""Every numeric option of every command has a limit, which is checked before any work starts."""

import importlib
import re
import typing

import pytest

from helpers import make_toy_flags, run_main
from three_dreamers import commands
from three_dreamers.__main__ import COMMANDS
from three_dreamers.console import UserError, format_flag
from three_dreamers.probes import record
from three_dreamers.sweep import cli as sweep

REQUIRED_ARGUMENTS = {"sweep": ["--out", "missing"], "benchmark": [], "offline": ["dreamerv3", "missing"]}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_numeric_option_is_rejected_outside_the_limits_that_help_states(name, capsys):
    module = importlib.import_module(COMMANDS[name])
    with pytest.raises(SystemExit, match="0"):
        run_main(module, "--help")
    help_text = " ".join(capsys.readouterr().out.split())
    assert "usage:" in help_text
    for field, hint in typing.get_type_hints(module.Options).items():
        for value in {int: [-1, 10**15], int | None: [-1, 10**15], float: [0, "inf", "nan"]}.get(hint, []):
            with pytest.raises(UserError, match=f"^{format_flag(field)} must be from .* to .*, not {value}") as error:
                run_main(module, *REQUIRED_ARGUMENTS.get(name, ["missing"]), f"{format_flag(field)}={value}")
            assert re.search("from .* to [^ ]*(?=, not)", str(error.value))[0] in help_text


def test_local_concurrency_is_limited_by_the_cores(monkeypatch):
    monkeypatch.setattr(sweep, "get_cpu_count", lambda: 2)
    with pytest.raises(UserError, match="--parallel must be at most 8 on this machine, not 9"):
        run_main(sweep, "--out", "missing", "--parallel", 9, "--dry-run")


def test_a_recording_must_fit_in_memory_and_on_the_disk(tmp_path, monkeypatch):
    argv = [tmp_path / "steps.pt", "--", *make_toy_flags(tmp_path / "run")]
    monkeypatch.setattr(commands, "get_host_memory", lambda: 100e9)
    with pytest.raises(UserError, match=r"--total-timesteps 50000000 needs 61\d\.\d GB; the limit is 80.0 GB"):
        run_main(record, *argv, "--total-timesteps", 50_000_000)
    usage = record.shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(record.shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match="--total-timesteps 240 needs .* free for"):
        run_main(record, *argv)
    assert not list(tmp_path.iterdir())
