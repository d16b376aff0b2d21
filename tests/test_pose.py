"""The pose probe, and the blind control."""

import contextlib
from unittest.mock import Mock

import pytest
import torch

import blind
import common
from env_helpers import get_inner_env
from helpers import run_main
from three_dreamers.probes import episodes, pose


def test_ridge_scores_explained_variance_and_does_not_reward_memorization():
    torch.manual_seed(0)
    inputs, noise = torch.randn(8, 500, 20), torch.randn(8, 500, 1, 2)
    known = (5 + 3 * inputs[..., :2])[:, :, None]
    scores = pose.evaluate_ridge(inputs, [known, known + 3 * noise, noise, torch.cat([known, 0 * noise], 2)])
    assert scores == pytest.approx([1, 0.5, 0, 1], abs=0.05)
    episode_ids = torch.eye(8)[:, None].expand(
        8, 500, 8
    )  # inputs that identify the episode, and a target that is fixed by it
    assert pose.evaluate_ridge(episode_ids, [torch.randn(8, 1, 1, 2).expand(8, 500, 1, 2)])[0] < 0


def test_the_baseline_sees_the_last_ten_clipped_actions_and_no_later_one():
    recent = pose.stack_recent_actions(torch.arange(1, 16.0).view(1, 15, 1) / 12)[0] * 12
    assert recent[2].round().tolist() == [0] * 7 + [1, 2, 3]
    assert recent[14].round().tolist() == [*range(6, 13), 12, 12, 12]


@pytest.mark.parametrize(
    "env_id, counts",
    [
        ("cheetah_run", [2, 6, 9]),
        ("walker_stand", [2, 6, 9]),
        ("cartpole_swingup", [1, 1, 2]),
        ("quadruped_walk", [5, 16, 22]),
    ],
)
def test_coordinates_omit_only_the_position_that_the_camera_tracks(env_id, counts):
    args = common.Args(env_id, workers=0, render_quality="low")
    with contextlib.closing(common.Envs(args, wrap=pose.Coordinates)) as envs:
        extras, data = envs.receive().extras, get_inner_env(envs).physics.data
        assert [extras[name].shape[1] for name in pose.GROUPS] == counts
        assert extras["velocities"][0, :, 0].tolist() == pytest.approx(data.qvel.tolist(), rel=1e-6)


def test_smooth_random_actions_keep_their_standard_deviation():
    torch.manual_seed(0)
    policy = episodes.SmoothRandomPolicy(2, common.Actions(200, False), (0.0, 0.9))
    actions = torch.stack([policy(None) for _ in range(100)], 1)
    assert actions.std((1, 2)).tolist() == pytest.approx([0.9, 0.9], abs=0.04)
    assert (actions[:, 1:] * actions[:, :-1]).mean((1, 2)).tolist() == pytest.approx([0, 0.9 * 0.81], abs=0.05)


@pytest.mark.slow
def test_a_blind_agents_embedding_explains_nothing_and_its_state_no_more_than_the_actions(tmp_path, capsys):
    flags = "--preset debug --env-id cheetah_run --workers 0 --action-repeat 20 --total-timesteps 100 --image-size 32"
    run_main(blind, *flags.split(), "--run-dir", tmp_path)
    capsys.readouterr()
    run_main(pose, tmp_path, "--episodes", 8, "--device", "cpu")
    actions, embedding, state = (
        [float(x) for x in line.split()[-3:]] for line in capsys.readouterr().out.splitlines()[2:]
    )
    assert actions[1] > 0.5
    assert max(embedding) <= 0
    assert 0 < state[1] < actions[1]


@pytest.mark.parametrize(
    "distractors, expected",
    [
        (("videos", "camera", "colours"), ("easy", ("camera", "colours"))),
        (("videos",), ("none", common.Args.distractors)),
        (("camera",), ("easy", ("camera",))),
    ],
)
def test_backgrounds_none_removes_only_the_videos_of_a_level(distractors, expected, monkeypatch):
    level = {"distraction": "easy", "distractors": distractors, "dynamic": False}
    trained = common.Args(backgrounds="/moved", eval_backgrounds="/moved:val", **level)
    monkeypatch.setattr(episodes, "load_run", Mock(return_value=(Mock(), trained)))
    monkeypatch.setattr(pose, "probe_agent", Mock(return_value={}))
    run_main(pose, "run", "--backgrounds", "none", "--device", "cpu")
    args = pose.probe_agent.call_args.args[1]
    assert (args.backgrounds, args.distraction, args.distractors) == ("none", *expected)
