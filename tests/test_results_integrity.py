"""No result is lost or mislabeled by a copy, an edit or a rollback of a run directory."""

import json
import shutil
import sys
import types

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import common
import dreamerv3
from helpers import ROOT, assert_logs_rise, make_toy_flags, read_all_files, read_metrics, run_main
from three_dreamers.commands import import_script
from three_dreamers.console import UserError


@pytest.fixture(scope="module")
def trained_run_dir(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("trained") / "run"
    run_main(dreamerv3, *make_toy_flags(run_dir, "--total-timesteps", 40, "--eval-every", 40, "--log-every", 10))
    return run_dir


@pytest.fixture
def run_dir(trained_run_dir, tmp_path):
    return shutil.copytree(trained_run_dir, tmp_path / "run")


def resume(run_dir, total_timesteps):
    run_main(dreamerv3, "--run-dir", run_dir, "--total-timesteps", total_timesteps)


@pytest.mark.parametrize(
    "reencode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", " \n\n").replace(", ", ",  ").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "no final newline", "blank lines"],
)
def test_a_reencoded_metrics_file_keeps_every_row(reencode, run_dir, capsys):
    rows = read_metrics(run_dir)
    path = run_dir / "metrics.jsonl"
    path.write_bytes(reencode(path.read_text()))
    resume(run_dir, 50)
    assert read_metrics(run_dir)[: len(rows)] == rows
    assert "lost rows" not in capsys.readouterr().out
    assert_logs_rise(run_dir, (40, 50))


def test_a_live_tensorboard_discards_the_steps_that_a_rollback_repeats(run_dir, tmp_path):
    backup = shutil.copytree(run_dir, tmp_path / "backup")
    resume(run_dir, 80)
    accumulator = EventAccumulator(str(run_dir)).Reload()
    shutil.copy(backup / "checkpoint.pt", run_dir)  # as if the run had been killed before its next save
    shutil.copytree(backup / "replay", run_dir / "replay", dirs_exist_ok=True)
    resume(run_dir, 80)
    steps = [event.step for event in accumulator.Reload().Tensors("charts/updates")]
    assert steps == [row["step"] for row in read_metrics(run_dir) if "charts/updates" in row]


@pytest.mark.parametrize("setting, value", [("learning_rate", 0.5), ("seed", 7), ("horizon", 4)])
def test_an_edited_config_is_rejected(setting, value, run_dir):
    config = json.loads((run_dir / "config.json").read_text())
    (run_dir / "config.json").write_text(json.dumps(config | {setting: value}))
    before = read_all_files(run_dir)
    for flags in (["--total-timesteps", 80], ["--eval-only"]):
        with pytest.raises(UserError, match=f"has {setting} = {value}, but the run was trained with {config[setting]}"):
            run_main(dreamerv3, "--run-dir", run_dir, *flags)
    assert read_all_files(run_dir) == before


def test_a_copy_that_shares_a_linked_replay_is_rejected_and_a_moved_run_is_not(run_dir, tmp_path):
    (run_dir / "replay").rename(tmp_path / "scratch")
    (run_dir / "replay").symlink_to(tmp_path / "scratch")
    resume(run_dir, 50)
    copied = shutil.copytree(run_dir, tmp_path / "copy", symlinks=True)
    with pytest.raises(UserError, match="is a copy of .* cp -aL"):
        resume(copied, 60)
    resume(run_dir.rename(tmp_path / "moved"), 60)
    assert len(list(tmp_path.glob("scratch/steps*"))) == 1


def test_two_copies_of_a_format_2_run_with_a_linked_replay_both_resume(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/data/format_2.zip", tmp_path)
    (tmp_path / "run/replay").rename(tmp_path / "scratch")
    (tmp_path / "run/replay").symlink_to(tmp_path / "scratch")
    shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)
    for total_timesteps in (160, 240):
        for name in ("copy", "run"):
            _, args = common.load(tmp_path / name, dreamerv3.Agent)
            args.run_dir, args.total_timesteps = tmp_path / name, total_timesteps
            monkeypatch.setattr(common, "parse", lambda args_class, args=args: args)  # --size does not accept "tiny"
            dreamerv3.main()
    assert_logs_rise(tmp_path / "run", (80, 160, 240))


def test_scores_of_an_edited_script_are_kept_beside_the_first_with_their_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "edited_fork.py"
    path.write_text((ROOT / "dreamerv3.py").read_text())
    script = import_script(str(path))
    run_main(script, *make_toy_flags(tmp_path / "run", "--total-timesteps", 20))
    versions = [path.read_text(), path.read_text() + "EDITED = True\n"]
    for code in versions:
        path.write_text(code)
        run_main(script, "--run-dir", tmp_path / "run", "--eval-only")
    scores = [json.loads(path.read_text()) for path in tmp_path.glob("run/eval/score-*.json")]
    assert sorted((tmp_path / "run" / score["source"] / path.name).read_text() for score in scores) == versions
    assert len({score["code"] for score in scores}) == 2


def test_eval_only_rejects_distractors_without_a_level(run_dir):
    for flags in (["--distractors", "camera"], ["--no-dynamic"]):
        with pytest.raises(UserError, match="need a --distraction level"):
            run_main(dreamerv3, "--run-dir", run_dir, "--eval-only", *flags)


def test_a_run_that_ends_before_its_first_update_says_so(tmp_path, capsys):
    run_main(dreamerv3, *make_toy_flags(tmp_path, "--total-timesteps", 6))
    assert "ended before the first update" in capsys.readouterr().out


def test_load_finds_the_args_of_an_agent_without_a_constructor(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    code = "import common, dreamerv3\nclass Args(dreamerv3.Args): pass\nclass Agent(dreamerv3.Agent): pass\n"
    (tmp_path / "bare_fork.py").write_text(code + "def main(): common.train(Args, Agent)\n")
    script = import_script(str(tmp_path / "bare_fork.py"))
    run_main(script, *make_toy_flags(tmp_path / "run", "--total-timesteps", 6))
    assert tuple(map(type, common.load(tmp_path / "run", script.Agent))) == (script.Agent, script.Args)


def test_args_defined_in_a_notebook_train_and_resume(tmp_path, monkeypatch):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    code = "import dataclasses, dreamerv3\n@dataclasses.dataclass\nclass Args(dreamerv3.Args):\n    bonus: float = 0.0"
    exec(code, vars(notebook))
    script = types.SimpleNamespace(__file__="ipykernel", main=lambda: common.train(notebook.Args, dreamerv3.Agent))
    for total_timesteps in (20, 40):
        run_main(script, *make_toy_flags(tmp_path, "--total-timesteps", total_timesteps, "--bonus", 1, "--workers", 2))
    assert_logs_rise(tmp_path, (20, 40))
    assert torch.load(tmp_path / "checkpoint.pt")["settings"]["bonus"] == 1


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--num-envs 20000", "--num-envs must be at most 1024"),
        ("--workers 20000", "--workers must be at most 1024"),
        ("--eval-episodes 1000000000", "--eval-episodes must be at most 100000"),
        ("--horizon 1000000", "--horizon must be at most 1000"),
        ("--train-ratio 1e12", "--train-ratio must be at most 100000"),
        ("--action-repeat 1000000000", "--action-repeat must be at most 10000"),
        ("--batch-length 100000", "--batch-length must be at most 4096"),
        ("--batch-size 20000 --num-envs 64", "--batch-size must be at most 16384"),
        ("--batch-size 16000 --num-envs 64 --size 200m --image-size 128", "GB.* lower --batch-size 16000"),
    ],
)
def test_a_setting_beyond_its_limit_is_rejected_before_anything_starts(flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run_main(dreamerv3, "--preset", "debug", "--run-dir", tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()
