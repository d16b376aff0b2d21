"""Hardware checks at startup. GPUs, cgroups and macOS are mocked."""

import json
import runpy
import sys

import pytest
import torch

import dreamerv3
from env_helpers import open_envs, roll_out
from helpers import make_toy_flags, run_main, run_python
from three_dreamers import hardware
from three_dreamers.console import UserError
from three_dreamers.envs import worker

requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can't use a GPU")


@requires_no_gpu
@pytest.mark.parametrize("gpu_indicator", ["nvidia-smi", "CUDA_VISIBLE_DEVICES", "device_count", "no kernels"])
def test_an_unusable_gpu_raises_an_error_that_names_the_remedy(gpu_indicator, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if gpu_indicator == "nvidia-smi":
        (tmp_path / gpu_indicator).write_text("#!/bin/sh\necho 'GPU 0: Tesla V100'")
        (tmp_path / gpu_indicator).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
    elif gpu_indicator == "CUDA_VISIBLE_DEVICES":
        monkeypatch.setenv(gpu_indicator, "0")
    else:
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_indicator == "no kernels")
    for name in ("auto", "cuda"):
        with pytest.raises(UserError, match="can't use the GPU .* install the build .* --device cpu$"):
            hardware.select_device(name)
    assert hardware.select_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.select_device("auto").type == "cpu"


@requires_no_gpu
def test_a_gpu_run_resumes_on_the_cpu_only_with_device_cpu(tmp_path):
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 20))
    config = json.loads((tmp_path / "config.json").read_text()) | {"device": "cuda:3"}
    config["history"][-1]["hardware"] = "NVIDIA H100"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="was trained on NVIDIA H100.*Pass --device cpu"):
        run_main(dreamerv3, "--run-dir", tmp_path, "--total-timesteps", 40)
    run_main(dreamerv3, "--run-dir", tmp_path, "--total-timesteps", 40, "--device", "cpu")


@pytest.mark.parametrize(
    "process_cgroups, files",
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "1000", "slurm/job/step/memory.max": "max"}),
        ("5:cpu,cpuacct:/a\n4:memory:/slurm/job\n0::/", {"memory/slurm/job/memory.limit_in_bytes": "1000"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "1000\n"}),  # a container sees its cgroup as the root
    ],
)
def test_host_memory_respects_the_cgroup_limit(process_cgroups, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": process_cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    assert hardware.get_host_memory() == 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    "environment, expected_message",
    [
        ({"MUJOCO_EGL_DEVICE_ID": "70"}, "MUJOCO_EGL_DEVICE_ID=70"),
        ({"MUJOCO_GL": "egl", "__EGL_VENDOR_LIBRARY_FILENAMES": "none.json"}, "MUJOCO_GL=egl does not work"),
        ({"MUJOCO_GL": "glfw"}, "MUJOCO_GL=glfw does not work"),  # it imports, and has no display to render on
    ],
)
def test_an_unusable_opengl_backend_gives_a_one_line_error(environment, expected_message, tmp_path):
    result = run_python("dreamerv3.py", "--run-dir", tmp_path / "run", **environment)
    assert result.returncode == 1, result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    assert expected_message in result.stderr, result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_workers_run_with_the_spawn_start_method_of_macos(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    start_method = runpy.run_path(worker.__file__)["START_METHOD"]
    monkeypatch.undo()
    assert start_method == "spawn"
    monkeypatch.setattr(worker, "START_METHOD", start_method)
    with open_envs("gym/toy_envs:Counter-v0", workers=1) as envs:
        assert roll_out(envs, 3).image[:, 0, 0, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "cpu_name, instructions, expected",
    [
        ("AMD EPYC", [], torch.float32),
        ("AMD EPYC", ["avx512_bf16"], torch.bfloat16),
        ("Intel Xeon", ["avx512_bf16"], torch.float32),
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], torch.bfloat16),
        ("Apple M3", ["bf16"], torch.float32),
    ],
)
def test_amp_selects_the_faster_precision_of_a_cpu(cpu_name, instructions, expected, monkeypatch):
    capabilities = {"cpu_name": cpu_name} | dict.fromkeys(instructions, True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert hardware.select_dtype(torch.device("cpu"), amp=True) == expected
    assert hardware.select_dtype(torch.device("cpu"), amp=False) == torch.float32
