"""The declared requirements and the wheel's contents. These tests use no network."""

import importlib.metadata
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tasksense
from helpers import ROOT, make_child_environment, run_main
from three_dreamers.console import UserError
from three_dreamers.training import source

PACKAGES_WITHOUT_WHEELS = {"labmaze", "dm-tree"}


def select_requirements(lines, python_version):
    """Return the requirements in `lines` whose markers hold on `python_version` with no extra, by canonical name."""
    environment = {"python_version": python_version, "python_full_version": f"{python_version}.0", "extra": ""}
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {
        canonicalize_name(requirement.name): requirement
        for requirement in requirements
        if requirement.marker is None or requirement.marker.evaluate(environment)
    }


def read_project_requirements(python_version):
    return select_requirements((ROOT / "requirements.txt").read_text().splitlines(), python_version)


@pytest.mark.parametrize("python_version", ["3.12", "3.13", "3.14", "3.15"])
def test_dm_control_is_required_only_where_labmaze_has_a_wheel(python_version):
    requirements = read_project_requirements(python_version)
    assert ("dm-control" in requirements) == (python_version == "3.12")
    assert not requirements.keys() & PACKAGES_WITHOUT_WHEELS
    assert {"torch", "numpy", "tyro", "tensorboard", "pillow", "tqdm"} <= requirements.keys()


@pytest.mark.parametrize("python_version", ["3.13", "3.14", "3.15"])
def test_the_other_requirements_of_dm_control_are_declared(python_version):
    expected = select_requirements(importlib.metadata.requires("dm_control"), python_version)
    assert expected.keys() - read_project_requirements(python_version).keys() == PACKAGES_WITHOUT_WHEELS


def test_pip_uv_and_setup_sh_require_the_same_dm_control_version():
    expected = f"dm_control{read_project_requirements('3.12')['dm-control'].specifier}"
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert pyproject["dependency-groups"]["dev"] == [expected]
    assert set(pyproject["tool"]["uv"]["exclude-dependencies"]) == PACKAGES_WITHOUT_WHEELS
    assert f'pip install --no-deps "{expected}"' in (ROOT / "tools/setup.sh").read_text()


@pytest.mark.parametrize("env_id", ["cheetah_run", "gym/toy_envs:Counter-v0"])
def test_a_run_without_dm_control_names_the_install_command_and_writes_nothing(env_id, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)  # makes the module unimportable
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"^dm_control is not installed; run: pip install --no-deps dm_control$"):
        run_main(tasksense, "--env-id", env_id, "--preset", "debug")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    clone = output_directory / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "docs", "tests", "runs", "build", "*.egg-info"))
    command = [sys.executable, "-m", "pip", "--quiet", "wheel", "--no-deps", "--no-build-isolation"]
    subprocess.run([*command, "--wheel-dir", output_directory, clone], check=True)
    shutil.rmtree(clone)
    return next(output_directory.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_contains_the_scripts_the_package_and_every_example(wheel_path):
    expected = {"common.py", "dreamerv3.py", "tasksense.py", "ne_dreamer.py"}
    expected |= {path.relative_to(ROOT).as_posix() for path in ROOT.glob("three_dreamers/**/*.py")}
    expected.add("three_dreamers/report/official_scores.csv")
    expected |= {f"three_dreamers/examples/{path.name}" for path in ROOT.glob("examples/*.py")}
    with zipfile.ZipFile(wheel_path) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.slow
def test_the_wheel_sweeps_and_reports_from_an_empty_directory(wheel_path, tmp_path):
    venv.create(tmp_path / "venv")
    site_packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    shutil.unpack_archive(wheel_path, site_packages, "zip")
    (site_packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))  # the dependencies, not the clone
    working_directory = tmp_path / "empty"
    working_directory.mkdir()

    def run_command(*argv):
        command = [tmp_path / "venv/bin/python", "-m", "three_dreamers", *argv]
        environment = make_child_environment(PYTHONPATH="")
        result = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
        return result.stdout + result.stderr

    usage = run_command()
    for name in ("sweep", "report", "offline", "benchmark", "attention", "true_mask"):
        assert name in usage

    sweep_flags = "--out runs --scripts dreamerpro --env-ids gym/CartPole-v1 --seeds 1"
    script_flags = "--preset debug --workers 0 --device cpu --total-timesteps 60 --prototypes 8"
    output = run_command("sweep", *sweep_flags.split(), "--", *script_flags.split())
    assert "finished gym-CartPole-v1__dreamerpro__default__1" in output, output
    assert "| gym/CartPole-v1 | " in run_command("report", "runs")
    run_dir = next(working_directory.glob("runs/gym*"))
    assert "states.png" in run_command("posthoc_decoder", run_dir, "--envs=1", "--steps=8", "--updates=1")
    assert {"dreamerpro.py", "common.py", "three_dreamers/layers.py"} <= source.read_sources(run_dir / "source").keys()
