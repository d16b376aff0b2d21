"""The Distracting Control Suite's levels, DAVIS's validation videos, and evaluating on other backgrounds."""

import json
import math

import numpy as np
import pytest
import torch

import common
import dreamerv3
from env_helpers import get_inner_env, make_davis_tree, open_envs, roll_out, save_image
from helpers import read_deterministic_metrics, read_metrics, run_main
from three_dreamers.console import UserError
from three_dreamers.envs import backgrounds
from three_dreamers.envs.distraction import CAMERA_DOMAINS, VideoDistractor
from three_dreamers.probes import offline, record

TASKS = ["ball_in_cup_catch", "cartpole_swingup", "cheetah_run", "finger_spin", "hopper_hop", "reacher_easy"]
TASKS += ["walker_walk"]
SCALES = {"easy": 0.1, "medium": 0.2, "hard": 0.3}
QUICK_FLAGS = ["--preset", "debug", "--workers", 0, "--action-repeat", 100, "--total-timesteps", 4000, "--horizon", 2]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Red encodes the video and green the frame. The names are unpadded, as ffmpeg's %d leaves them."""
    directory = tmp_path_factory.mktemp("videos")
    for video in range(10):
        for frame in range(12):
            save_image(directory / f"clip{video + 1}" / f"{frame + 1}.png", (20 * video, 20 * frame, 0), size=(2, 2))
    return str(directory)


def parse_args(*argv):
    return common.parse(dreamerv3.Args, list(map(str, argv)))


def record_camera_poses(env, steps):
    """Reset `env`, and return the camera's offsets (steps, 3) from its origin and its rotations (steps, 3, 3)."""
    data, rows = env.physics.data, []
    env.reset()
    for step in range(steps):
        origin = data.subtree_com[1] * bool(env.physics.model.cam_mode[0])
        rows.append((data.cam_xpos[0] - origin, data.cam_xmat[0].reshape(3, 3).copy()))
        env.step(np.full(env.actions.width, math.sin(step / 5)))
    return [np.array(x) for x in zip(*rows, strict=True)]


@pytest.mark.parametrize("level, count", [("easy", 4), ("medium", 8), ("hard", 10)])
def test_level_plays_its_first_videos_in_order(level, count, videos):
    with open_envs("cheetah_run", backgrounds=videos, distraction=level, distractors=("videos",)) as envs:
        assert envs.backgrounds.summary.startswith(f"120 frames in 10 videos; {level} plays {count} of them")
        indices = envs.backgrounds.images[:, 0, 0] // 20
        assert indices[:, :2].tolist() == [[video, frame] for video in range(count) for frame in range(12)]
        indices = (roll_out(envs, 30).image[:, 0, 0, 0] / 20).round()
    assert len(indices[:, 0].unique()) == 1
    assert indices[:, 1].unique().tolist() == list(range(12))
    assert indices[:, 1].diff().abs().max() == 1


def test_video_reverses_at_its_ends_and_starts_anywhere():
    video, starts = VideoDistractor([range(10, 13), range(20, 21)], True, np.random.default_rng(0)), set()
    for _ in range(100):
        video.reset()
        indices = [video.get_index()] + [video.step() or video.get_index() for _ in range(12)]
        starts.add(tuple(indices[:2]))
        assert set(indices) == {20} or "10 11 12 12 11 10" in " ".join(map(str, indices))
    assert starts == {(10, 10), (10, 11), (11, 10), (11, 12), (12, 11), (12, 12), (20, 20)}


def test_video_advances_at_every_environment_step(videos):
    settings = dict(backgrounds=videos, distraction="easy", distractors=("videos",), action_repeat=3)
    with open_envs("cheetah_run", **settings) as envs:
        assert (roll_out(envs, 12).image[:, 0, 0, 0, 1] / 20).round().diff().abs().max() == 3


@pytest.mark.parametrize("env_id", TASKS)
def test_camera_stays_within_original_ranges_and_speeds(env_id):
    assert len(TASKS) == len(CAMERA_DOMAINS)
    scale = SCALES["hard"]
    with open_envs(env_id) as plain, open_envs(env_id, distraction="hard", distractors=("camera",)) as moving:
        for _ in range(3):
            (default_offset, *_), default_rotations = record_camera_poses(get_inner_env(plain), 1)
            offsets, rotations = record_camera_poses(get_inner_env(moving), 120)
            distance = np.linalg.norm(default_offset)
            zoom = np.linalg.norm(offsets, axis=1) / distance
            assert 1 - 0.5 * scale - 1e-9 <= zoom.min()
            assert zoom.max() <= 1 + 1.5 * scale + 1e-9
            polar = np.arccos(offsets[:, 2] / zoom / distance)
            assert np.abs(polar - np.arccos(default_offset[2] / distance)).max() <= scale * math.pi / 2 + 1e-9
            assert np.allclose(rotations @ rotations.transpose(0, 2, 1), np.eye(3))
            assert np.linalg.det(rotations).min() > 0
            assert (rotations[:, :, 2] @ default_rotations[0, :, 2]).min() > 0.5
            if env_id != "reacher_easy":  # around its pole, a limit on the angle can move it further
                assert 0 < np.linalg.norm(np.diff(offsets, axis=0), axis=1).max() <= 0.4 * scale * distance / 4 + 1e-9
                roll = np.arctan2(rotations[:, 2, 0], rotations[:, 2, 1])
                assert np.abs(roll).max() <= scale * math.pi / 2 + 1e-9
                assert 0 < np.abs(np.diff(roll)).max() <= scale * math.pi / 50 + 1e-9
                assert offsets[:, 2].min() >= -1e-9
                assert offsets[:, 1].max() <= 0


@pytest.mark.parametrize("level, scale", SCALES.items())
def test_colors_stay_within_original_range_and_speed(level, scale):
    with (
        open_envs("walker_walk") as plain,
        open_envs("walker_walk", distraction=level, distractors=("colours",)) as envs,
    ):
        default_rgba, env = get_inner_env(plain).physics.model.mat_rgba, get_inner_env(envs)
        rgba = np.array([env.step(np.zeros(6)) and env.physics.model.mat_rgba.copy() for _ in range(200)])
        assert 0.9 * scale < np.abs(rgba - default_rgba).max() <= scale + 1e-6
        assert (rgba[..., 3] == default_rgba[:, 3]).all()
    assert np.diff(rgba[..., :3], axis=0).std() == pytest.approx(0.03 * scale, rel=0.1)


def test_static_distractions_change_between_episodes_only(videos):
    with open_envs("cartpole_balance", backgrounds=videos, distraction="hard", dynamic=False) as envs:
        env, episodes = get_inner_env(envs), []
        for _ in range(2):
            offsets, rotations = record_camera_poses(env, 10)
            appearances = [
                env.step(np.zeros(1)) and (env.video.get_index(), *env.physics.model.mat_rgba.flat) for _ in "ab"
            ]
            assert np.allclose(offsets, offsets[0])
            assert np.allclose(rotations, rotations[0])
            assert len(set(appearances)) == 1
            episodes.append(np.array([*offsets[0], *appearances[0][:4]]))
    assert (episodes[0] != episodes[1]).all()


@pytest.mark.slow
def test_each_distractor_is_seeded_visible_and_leaves_task_unchanged(videos):
    def collect_steps(*distractors, **settings):
        source = videos if "videos" in distractors else "none"
        level = "medium" if distractors else "none"
        with open_envs(
            "walker_walk", 2, backgrounds=source, distraction=level, distractors=distractors, **settings
        ) as envs:
            return roll_out(envs, 6, 0.5)

    all_distractors = "videos", "camera", "colours"
    runs = [
        collect_steps(),
        collect_steps("videos"),
        collect_steps("camera"),
        collect_steps("colours"),
        collect_steps(*all_distractors),
    ]
    assert len({x.image.numpy().tobytes() for x in runs}) == 5
    assert all(torch.equal(x.reward, runs[0].reward) for x in runs)
    assert torch.equal(collect_steps(*all_distractors, workers=2).image, runs[-1].image)
    assert not torch.equal(collect_steps(*all_distractors, seed=2).image, runs[-1].image)


def test_level_defaults_to_davis_only_with_videos():
    assert parse_args("--distraction", "easy").backgrounds == "davis"
    args = parse_args("--distraction", "easy", "--distractors", "colours", "camera", "colours")
    assert (args.backgrounds, args.distractors) == ("none", ("camera", "colours"))
    assert parse_args("--backgrounds", "davis:train").backgrounds == "davis"


@pytest.mark.parametrize(
    "argv, message",
    [
        ("--distraction easy --backgrounds none", "--distractors camera colours"),
        ("--distraction easy --backgrounds synthetic", "synthetic has none"),
        ("--distraction easy --distractors", "at least one"),
        ("--distractors camera", "need a --distraction level"),
        ("--no-dynamic", "need a --distraction level"),
        ("--distraction easy --env-id gym/CartPole-v1", "dm_control tasks only"),
        ("--eval-backgrounds davis --env-id gym/CartPole-v1", "--eval-backgrounds works on dm_control"),
        ("--eval-backgrounds nowhere:val", "--eval-backgrounds .* does not exist"),
        ("--backgrounds synthetic:val", "does not exist"),
    ],
)
def test_invalid_settings_are_rejected(argv, message):
    with pytest.raises(UserError, match=message):
        parse_args(*argv.split())


def test_invalid_data_and_domains_are_rejected(videos, monkeypatch):
    with pytest.raises(UserError, match="plays 4 videos.* has 1"):
        open_envs("cheetah_run", backgrounds=f"{videos}/clip1", distraction="easy")
    with pytest.raises(UserError, match="moves the camera of"):
        open_envs("point_mass_easy", distraction="easy", distractors=("camera",))
    with pytest.raises(UserError, match="needs DAVIS's ImageSets/2017/val.txt"):
        open_envs("cheetah_run", backgrounds=f"{videos}:val")
    monkeypatch.setattr(backgrounds, "MAX_BACKGROUNDS", 100)
    with pytest.raises(UserError, match="would play 120 frames"):
        open_envs("cheetah_run", backgrounds=videos, distraction="hard")


def test_validation_split_of_download_and_of_directory(tmp_path, monkeypatch):
    davis = make_davis_tree(tmp_path)
    (davis / "ImageSets/2017/val.txt").write_text("held-out\n")
    monkeypatch.setattr(backgrounds, "fetch_davis", lambda: davis)
    for source in ("davis", f"{davis.parent}/", davis / "JPEGImages/480p"):
        both = [backgrounds.load_backgrounds(parse_args("--backgrounds", f"{source}{split}")) for split in ("", ":val")]
        assert [x.summary for x in both] == ["4 frames in 2 videos", "2 frames in 1 videos"]
    training_video = backgrounds.find_images(davis)[0].parent
    with pytest.raises(UserError, match="none lists"):
        backgrounds.load_backgrounds(parse_args("--backgrounds", f"{training_video}:val"))


@pytest.mark.slow
def test_eval_backgrounds_get_their_own_tag_and_change_nothing_else(videos, tmp_path, capsys):
    flags = [*QUICK_FLAGS, "--backgrounds", f"{videos}/clip1"]
    run_main(dreamerv3, *flags, "--run-dir", tmp_path / "plain")
    run_main(dreamerv3, *flags, "--run-dir", tmp_path / "both", "--eval-backgrounds", f"{videos}/clip10")
    assert "eval_backgrounds 12 frames in 1 videos" in capsys.readouterr().out
    rows = read_deterministic_metrics(tmp_path / "both")
    assert [row["step"] for row in rows if "eval_backgrounds/return" in row] == [2000, 4000]
    assert [
        {k: v for k, v in row.items() if "eval_backgrounds" not in k} for row in rows
    ] == read_deterministic_metrics(tmp_path / "plain")
    for name, red in (("policy-4000.gif", 0), ("policy-4000-eval_backgrounds.gif", 180)):
        assert abs(backgrounds.read_image(tmp_path / "both/pictures" / name).getpixel((0, 0))[0] - red) < 10
    run_main(dreamerv3, "--run-dir", tmp_path / "both", "--total-timesteps", 6000)
    assert "eval_backgrounds/return" in read_metrics(tmp_path / "both")[-1]


@pytest.mark.slow
def test_eval_only_records_each_score_with_its_settings_and_step(videos, tmp_path, capsys):
    run_main(dreamerv3, *QUICK_FLAGS, "--run-dir", tmp_path)
    level = ["--distraction", "easy", "--backgrounds", videos]
    for flags in ([], level, [*level, "--no-dynamic"], level):
        run_main(dreamerv3, "--run-dir", tmp_path, "--eval-only", *flags)
    records = [json.loads(path.read_text()) for path in tmp_path.glob("eval/score-*.json")]
    settings = sorted((x["settings"]["distraction"], x["settings"]["dynamic"], x["step"]) for x in records)
    assert settings == [("easy", False, 4000), ("easy", True, 4000), ("none", True, 4000)]
    printed = capsys.readouterr().out
    assert all(f"\nreturn {np.mean(x['returns']):.1f} ±" in printed for x in records)


@pytest.mark.slow
def test_eval_only_uses_the_distraction_in_its_flags(videos, tmp_path):
    command = [*QUICK_FLAGS, "--distraction", "hard", "--backgrounds", videos, "--run-dir", tmp_path]
    run_main(dreamerv3, *command)
    eval_flags = ["--run-dir", tmp_path, "--eval-only"]
    assert parse_args(*eval_flags, "--distraction", "easy").backgrounds == videos
    assert parse_args(*eval_flags, "--distractors", "camera").backgrounds == "none"
    assert parse_args(*eval_flags, "--distraction", "none").backgrounds == "none"
    assert parse_args(*eval_flags, "--distraction", "none", "--backgrounds", videos).backgrounds == videos

    run_main(dreamerv3, *command, "--eval-backgrounds", f"{videos}/clip2", "--eval-only")
    records = [json.loads(path.read_text()) for path in tmp_path.glob("eval/score-*.json")]
    assert sorted(x["settings"]["backgrounds"] for x in records) == [videos, f"{videos}/clip2"]


@pytest.mark.slow
def test_recording_keeps_its_level(tmp_path):
    level = ["--distraction", "easy", "--no-dynamic", "--distractors", "camera", "colours"]
    run_main(record, tmp_path / "steps.pt", "--", *QUICK_FLAGS, *level)
    offline_run = ["dreamerv3", tmp_path / "steps.pt", "--", *QUICK_FLAGS, "--run-dir", tmp_path / "run"]
    with pytest.raises(UserError, match="--distraction is easy in"):
        run_main(offline, *offline_run, "--distraction", "hard")
    run_main(offline, *offline_run)
    args = common.load(tmp_path / "run", dreamerv3.Agent)[1]
    assert (args.distraction, args.dynamic, args.distractors) == ("easy", False, ("camera", "colours"))
