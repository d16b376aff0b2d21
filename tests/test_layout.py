"""The import graph, unchanged copies of released scripts, and the source snapshot in a run directory."""

import ast
import graphlib
import json
import shutil
import site
import subprocess
import sys

import pytest

import dreamerv3
from helpers import (
    ROOT,
    make_child_environment,
    make_toy_flags,
    read_deterministic_metrics,
    read_metrics,
    run_main,
    run_python,
)
from three_dreamers.training import source

SCRIPT_NAMES = ["dreamerv3", "tasksense", "ne_dreamer"]
TOOL_NAMES = {"report", "sweep", "probes", "benchmark", "call_count", "commands", "__main__"}  # in three_dreamers/
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("three_dreamers/**/*.py"), *(ROOT / f"{name}.py" for name in ["common", *SCRIPT_NAMES])]
}
TOOL_MODULES = {name for name in MODULE_PATHS if set(name.split(".")[1:2]) & TOOL_NAMES}
TRAINING_MODULES = {name for name in MODULE_PATHS if name.startswith("three_dreamers")} - TOOL_MODULES


def find_runtime_imports(node):
    """Return the project's modules that the AST `node` imports anywhere but under `if TYPE_CHECKING:`."""
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names} & MODULE_PATHS.keys()
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, f"line {node.lineno} has a relative import, which this function does not resolve"
        names = [f"{node.module}.{alias.name}" for alias in node.names]
        return {name if name in MODULE_PATHS else node.module for name in names} & MODULE_PATHS.keys()
    is_type_checking = isinstance(node, ast.If) and ast.unparse(node.test).removeprefix("typing.") == "TYPE_CHECKING"
    children = node.orelse if is_type_checking else ast.iter_child_nodes(node)
    return set().union(*map(find_runtime_imports, children))


@pytest.fixture(scope="module")
def import_graph():
    return {name: find_runtime_imports(ast.parse(path.read_bytes())) for name, path in MODULE_PATHS.items()}


@pytest.mark.parametrize(
    "code, expected",
    [
        ("import common, torch", {"common"}),
        ("from three_dreamers import layers", {"three_dreamers.layers"}),
        ("def load():\n    from common import Agent", {"common"}),
        ("if TYPE_CHECKING:\n    import common\nelse:\n    import tasksense", {"tasksense"}),
    ],
)
def test_find_runtime_imports(code, expected):
    assert find_runtime_imports(ast.parse(code)) == expected


def test_there_is_no_runtime_import_cycle(import_graph):
    assert "three_dreamers.layers" in import_graph["common"]
    import_order = list(graphlib.TopologicalSorter(import_graph).static_order())  # raises CycleError
    assert import_order.index("three_dreamers.layers") < import_order.index("common") < import_order.index("tasksense")


def test_training_modules_import_no_script_no_tool_and_not_common(import_graph):
    assert {"three_dreamers.report", "three_dreamers.sweep", "three_dreamers.probes"} <= TOOL_MODULES
    assert "three_dreamers.layers" in TRAINING_MODULES
    for name in ["common", *TRAINING_MODULES]:
        assert import_graph[name] <= TRAINING_MODULES, name


@pytest.mark.parametrize("script_name", SCRIPT_NAMES)
def test_a_script_imports_no_project_module_but_common(script_name, import_graph):
    assert import_graph[script_name] == {"common"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "script_name, flags",
    [
        ("dreamerv3", []),
        ("tasksense", []),
        ("tasksense", ["--mask-as-channel"]),
        ("tasksense", ["--focus"]),
        ("ne_dreamer", []),
    ],
    ids=str,
)
def test_an_unchanged_copy_of_a_released_script_trains(script_name, flags, tmp_path):
    shutil.unpack_archive(ROOT / "tests/data/released_scripts.zip", tmp_path)
    (tmp_path / f"{script_name}.py").rename(tmp_path / "fork.py")
    result = run_python("fork.py", *make_toy_flags("run", "--total-timesteps", 80, *flags), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert {"eval/return", "losses/total"} <= read_metrics(tmp_path / "run")[-1].keys()


@pytest.mark.slow
def test_the_source_snapshot_is_complete_and_reproduces_the_run(tmp_path):
    working_directory = tmp_path / "work"
    package = working_directory / "ideas"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from . import scales\nENTRY_POINT = 'ideas.world:World'\n")
    (package / "scales.py").write_text("IMAGE = 0.5\n")
    (package / "unused.py").write_text("")
    (package / "world.py").write_text("")
    shutil.copy(ROOT / "tests/toy_envs.py", working_directory)
    code = (ROOT / "dreamerv3.py").read_text().replace("= args.rec_scale", "= ideas.scales.IMAGE")
    assert "ideas.scales.IMAGE" in code
    (working_directory / "fork.py").write_text(code.replace("import common\n", "import common\nimport ideas\n"))
    flags = "--total-timesteps", 40, "--workers", 1
    result = run_python("fork.py", *make_toy_flags(tmp_path / "first", *flags), cwd=working_directory)
    assert result.returncode == 0, result.stderr
    shutil.rmtree(working_directory)

    snapshot = tmp_path / "first/source"
    expected_files = {MODULE_PATHS[name].relative_to(ROOT).as_posix() for name in ["common", *TRAINING_MODULES]}
    expected_files |= {"fork.py", "toy_envs.py", "ideas/__init__.py", "ideas/scales.py", "ideas/world.py"}
    assert source.read_sources(snapshot).keys() == expected_files
    # -S skips the .pth files, so an editable install of the project can't supply a missing module.
    command = [sys.executable, "-S", snapshot / "fork.py", *make_toy_flags(tmp_path / "second", *flags)]
    environment = make_child_environment(PYTHONPATH=":".join(site.getsitepackages()))
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert read_deterministic_metrics(tmp_path / "first") == read_deterministic_metrics(tmp_path / "second")
    assert source.read_sources(tmp_path / "second/source") == source.read_sources(snapshot)


def test_resuming_with_edited_code_adds_a_second_snapshot(tmp_path, monkeypatch):
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 40))
    first_sources = source.read_sources(tmp_path / "source")
    collect = source.collect_sources
    monkeypatch.setattr(source, "collect_sources", lambda *args: collect(*args) | {"common.py": b"edited"})
    for total_timesteps in (60, 80):
        run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", total_timesteps))
    history = json.loads((tmp_path / "config.json").read_text())["history"]
    second_snapshot = f"source-from-step-{history[1]['step']}"
    assert [entry["source"] for entry in history] == ["source", second_snapshot, second_snapshot]
    assert source.read_sources(tmp_path / "source") == first_sources
    assert source.read_sources(tmp_path / second_snapshot) == first_sources | {"common.py": b"edited"}


@pytest.mark.slow
def test_workers_ignore_modules_of_the_same_name_in_the_working_directory(tmp_path):
    (tmp_path / "common.py").write_text("raise SystemExit('shadowing common.py')")
    (tmp_path / "three_dreamers").mkdir()
    (tmp_path / "three_dreamers/__init__.py").write_text("raise SystemExit('shadowing package')")
    flags = make_toy_flags("run", "--total-timesteps", 20, "--workers", 1)
    result = run_python(ROOT / "dreamerv3.py", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "shadowing" not in result.stderr
