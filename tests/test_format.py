"""Run directories written by released versions still load and resume."""

import json
import shutil

import pytest
import torch

import common
import dreamerv3
import tasksense
from helpers import CONTINUOUS, ROOT, SCRIPTS, assert_logs_rise, read_metrics, run_main
from three_dreamers.cli import read_settings
from three_dreamers.config import FORMAT, METADATA_KEYS, read_config
from three_dreamers.files import load_tensors

# Expected settings by archive name. Format 1 had other defaults, and neither --focus nor --mask-as-channel.
TASKSENSE_SETTINGS = {
    "tasksense_format_1": dict(focus=False, mask_as_channel=True, initial_logit=0, tau=0.5),
    "tasksense_format_2_focus": dict(focus=True, mask_as_channel=False, inverse_scale=1000, sparse_scale=50),
    "tasksense_format_2_mask_as_channel": dict(focus=False, mask_as_channel=True, initial_logit=4, lattice=4),
}


def unpack_run(archive_name, output_directory):
    shutil.unpack_archive(ROOT / f"tests/data/{archive_name}.zip", output_directory)
    return output_directory / "run"


def rename_std_layer(by_name):
    """Format 3 renamed this one layer."""
    return {name.replace("actor.deviation.", "actor.std."): value for name, value in by_name.items()}


def assert_weights_equal(agent, checkpoint):
    expected = rename_std_layer(checkpoint["weights"]) | {"update_count": checkpoint["optimizer"]["count"]}
    torch.testing.assert_close(dict(agent.state_dict()), expected, rtol=0, atol=0)


def assert_resumed_to_step_160(run_dir, old_checkpoint):
    assert_logs_rise(run_dir, (80, 160))
    config = read_config(run_dir)
    assert config["format"] == FORMAT
    assert len(config["history"]) == 2
    assert load_tensors(run_dir / "checkpoint.pt")["optimizer"]["count"] > old_checkpoint["optimizer"]["count"] > 0


@pytest.mark.parametrize("format_version", [1, 2])
def test_a_dreamerv3_run_of_each_format_loads_and_resumes(format_version, tmp_path, monkeypatch):
    run_dir = unpack_run(f"format_{format_version}", tmp_path)
    assert read_config(run_dir)["format"] == format_version
    checkpoint = load_tensors(run_dir / "checkpoint.pt")
    agent, args = common.load(run_dir, dreamerv3.Agent)
    assert_weights_equal(agent, checkpoint)

    args.run_dir = run_dir
    monkeypatch.setattr(common, "parse", lambda args_class: args)  # --size does not accept "tiny"
    dreamerv3.main()
    assert_resumed_to_step_160(run_dir, checkpoint)


@pytest.mark.parametrize("archive_name, expected_settings", TASKSENSE_SETTINGS.items(), ids=list(TASKSENSE_SETTINGS))
def test_a_tasksense_run_loads_and_resumes_with_its_own_settings(
    archive_name, expected_settings, tmp_path, monkeypatch
):
    monkeypatch.setitem(common.SIZES, "1m", common.Size(deter=16, hidden=4, classes=2, depth=2, units=4))
    monkeypatch.setattr(tasksense, "MLP_UNITS", 8)
    run_dir = unpack_run(archive_name, tmp_path)
    old_config = json.loads((run_dir / "config.json").read_text())
    assert f"format_{old_config['format']}" in archive_name
    old_metrics = read_metrics(run_dir)
    checkpoint = load_tensors(run_dir / "checkpoint.pt")
    agent, args = common.load(run_dir, tasksense.Agent)
    assert_weights_equal(agent, checkpoint)
    assert {name: getattr(args, name) for name in expected_settings} == expected_settings

    run_main(tasksense, "--run-dir", run_dir, "--total-timesteps", 160)
    assert_resumed_to_step_160(run_dir, checkpoint)
    assert read_metrics(run_dir)[: len(old_metrics)] == old_metrics
    stored_names = old_config.keys() - METADATA_KEYS - {"run_dir", "total_timesteps"}
    expected_config = {name: old_config[name] for name in stored_names} | expected_settings
    config = read_config(run_dir)
    assert {name: config[name] for name in expected_config} == expected_config


@pytest.mark.parametrize("script", SCRIPTS)
def test_weights_keep_their_format_1_names_and_shapes(script, tmp_path):
    run_dir = unpack_run("format_1", tmp_path)
    config = json.loads((run_dir / "config.json").read_text())
    config |= {"script": script.__name__, "size": "12m", "batch_length": 64}
    if script is tasksense:
        config["lattice"] = 8
    (run_dir / "config.json").write_text(json.dumps(config))
    args = script.Args(**read_settings(run_dir, script.Args))
    shapes = {name: list(tensor.shape) for name, tensor in script.Agent(args, CONTINUOUS).state_dict().items()}
    assert shapes.pop("update_count") == []  # new in format 3
    assert shapes == rename_std_layer(json.loads((tmp_path / "shapes.json").read_text())[script.__name__])
