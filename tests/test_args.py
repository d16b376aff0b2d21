"""The command line."""

import dataclasses
import re

import pytest

import common
import dreamerv3
import ne_dreamer
import tasksense
from helpers import SCRIPTS, run_main, run_python
from three_dreamers.console import UserError, format_flag


@pytest.mark.parametrize("script", SCRIPTS)
def test_defaults_are_the_papers(script):
    args = common.parse(script.Args, [])
    assert args.total_timesteps == (1_000_000 if script is ne_dreamer else 500_000)
    assert (args.env_id, args.size, args.num_envs, args.action_repeat) == ("cheetah_run", "12m", 16, 2)
    assert (args.batch_size, args.batch_length, args.train_ratio, args.learning_rate) == (16, 64, 512, 4e-5)
    assert (args.eval_every, args.eval_episodes, args.render_quality) == (10_000, 10, "paper")
    assert args.compile
    assert args.amp
    assert args.capture


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_help_documents_every_flag_without_opengl(script):
    result = run_python(script.__file__, "--help", MUJOCO_GL="broken", COLUMNS="400")
    assert result.returncode == 0
    assert all(format_flag(field.name) in result.stdout for field in dataclasses.fields(script.Args))
    assert not re.search(r"(INT|FLOAT|STR)[\s│]+\(default", result.stdout)


def test_an_explicit_flag_overrides_a_preset_even_at_its_default_value():
    args = common.parse(tasksense.Args, ["--size", "12m", "--compile", "--preset", "debug", "--batch_size=3"])
    assert (args.size, args.compile, args.batch_size, args.batch_length) == ("12m", True, 3, 8)


@pytest.mark.parametrize(
    "env_id, expected_repeat", [("walker_stand", 4), ("gym/CartPole-v1", 1), ("dmlab/rooms_watermaze", 4)]
)
def test_the_laptop_preset_keeps_the_action_repeat_of_other_suites(env_id, expected_repeat):
    assert common.parse(dreamerv3.Args, ["--preset", "laptop", "--env-id", env_id]).action_repeat == expected_repeat


def test_only_the_laptop_preset_has_cartpole_specific_values():
    def parse_flags(flags):
        args = common.parse(dreamerv3.Args, ["--env-id", "Cartpole-Swingup", *flags.split()])
        return args.action_repeat, args.train_ratio, args.total_timesteps

    assert parse_flags("--preset laptop") == (8, 32, 320_000)
    assert parse_flags("--preset laptop --action-repeat 4") == (4, 32, 320_000)
    assert parse_flags("") == (2, 512, 500_000)


@pytest.mark.parametrize(
    "alias, expected",
    [
        *((x, "cheetah_run") for x in ("dmc_cheetah_run", "cheetah-run", "dm_control/cheetah-run-v0", "Cheetah Run ")),
        ("cup_catch", "ball_in_cup_catch"),
        ("dm_control/ball_in_cup-catch-v0", "ball_in_cup_catch"),
        ("gym/My-Env-v0", "gym/My-Env-v0"),
    ],
)
def test_env_id_aliases_are_normalized(alias, expected):
    assert common.parse(dreamerv3.Args, ["--env-id", alias]).env_id == expected


@pytest.mark.parametrize(
    "script, flags, message",
    [
        (dreamerv3, "--env-id cheeta_run", "nearest: cheetah_run"),
        (dreamerv3, "--num-envs 0", "--num-envs"),
        (dreamerv3, "--seed -1", "--seed"),
        (dreamerv3, "--learning-rate nan", "--learning-rate"),
        (dreamerv3, "--rec-scale -1", "--rec-scale"),
        (dreamerv3, "--batch-length 1", "--batch-length"),
        (dreamerv3, "--buffer-size 20", "--buffer-size"),
        (dreamerv3, "--device cuda:99", "--device"),
        (dreamerv3, "--eval-only", "--run-dir"),
        (dreamerv3, "--env-id gym/CartPole-v1 --backgrounds synthetic", "--backgrounds"),
        (dreamerv3, "--workers 0 --buffer-size 10000000000 --total-timesteps 10000000000", "lower --buffer-size"),
        (tasksense, "--lattice 7", "--lattice"),
        (tasksense, "--tau 0", "--tau"),
        (ne_dreamer, "--no-transformer --no-projector", "--no-projector"),
    ],
)
def test_an_invalid_setting_raises_a_one_line_error_and_writes_nothing(script, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message) as error:
        run_main(script, "--preset", "debug", *flags.split())
    assert "\n" not in str(error.value)
    assert not list(tmp_path.iterdir())
