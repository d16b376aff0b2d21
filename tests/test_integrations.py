"""Exported policies, and Weights & Biases in its offline mode."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch

import common
import dreamerv3
import proprio
import tasksense
from helpers import make_child_environment, make_toy_flags, read_events, read_metrics, run_main

# The finder hides this project and its other dependencies, as if only torch were installed.
REPLAY_EXPORTED_POLICIES = """
import sys, torch
class Finder:
    def find_spec(name, *args):
        assert name.split(".")[0] not in ("three_dreamers", "common", "dreamerv3", "tasksense", "dm_control", "tyro")
sys.meta_path.insert(0, Finder)
for name in sys.argv[1:]:
    policy = torch.export.load(f"{name}.pt2").module()
    torch.manual_seed(0)
    for inputs, extras, expected in torch.load(f"{name}.pt"):
        torch.testing.assert_close(policy(*inputs, **extras), expected.clamp(-1, 1))
    print(name)
"""


@pytest.mark.slow
def test_an_exported_policy_acts_as_the_original_in_a_process_with_only_torch(tmp_path):
    cartpole_flags = ["--env-id", "cartpole_balance", "--action-repeat", 200, "--eval-every", 1000]
    cases = {"dreamerv3": (dreamerv3, []), "tasksense": (tasksense, []), "proprio": (proprio, cartpole_flags)}
    for name, (script, flags) in cases.items():
        run_main(script, *make_toy_flags(tmp_path / name, "--total-timesteps", 30, *flags))
        deterministic = script is tasksense
        common.export_policy(tmp_path / name, script.Agent, tmp_path / f"{name}.pt2", 2, deterministic)
        agent, args = common.load(tmp_path / name, script.Agent)
        args.eval_deterministic = deterministic
        policy, steps = common.Policy(agent, 2), []
        with contextlib.closing(common.Envs(args, 2)) as envs:
            torch.manual_seed(0)
            for _ in range(22):  # longer than an episode
                obs = envs.receive()
                envs.send(action := policy(obs))
                steps.append(((obs.image, obs.reward, obs.is_first), obs.extras, action))
        torch.save(steps, tmp_path / f"{name}.pt")
    command = [sys.executable, "-c", REPLAY_EXPORTED_POLICIES, *cases]
    variables = make_child_environment(PYTHONPATH="")
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.stdout.split() == list(cases), result.stderr


def read_wandb_history(path):
    """Return the logged rows of an offline run's file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload, rows = path.read_bytes(), 7, b"", []
    while offset + 7 <= len(data):
        if (padding := -offset % 32768) < 7:
            offset += padding
        length, chunk_type = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        payload += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if chunk_type in (1, 4):  # a whole record, or its last chunk
            items, payload = Record.FromString(payload).history.item, b""
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    return [row for row in rows if row]


@pytest.mark.slow
def test_track_sends_every_tag_and_a_resume_continues_the_same_run(tmp_path, monkeypatch):
    run_dir = tmp_path / "run"
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run_main(dreamerv3, *make_toy_flags(run_dir, "--total-timesteps", 40, "--track"))
    run_main(dreamerv3, "--run-dir", run_dir, "--total-timesteps", 80)
    files = sorted(run_dir.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2
    assert files[0].name == files[1].name  # it holds the run's id
    tracked = [row for path in files for row in read_wandb_history(path)]
    tags = {tag for row in tracked for tag in row if not tag.startswith("_")}
    assert tags == {"global_step", *read_events(run_dir)}
    for tag in ("eval/return", "losses/total"):
        expected = [(row["step"], row[tag]) for row in read_metrics(run_dir) if tag in row]
        assert [(row["global_step"], row[tag]) for row in tracked if tag in row] == expected


def test_track_without_wandb_names_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit, match="--track needs wandb: pip install wandb"):
        run_main(dreamerv3, *make_toy_flags(tmp_path / "run", "--track"))
    assert not (tmp_path / "run").exists()
