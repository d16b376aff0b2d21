"""The benchmark and the diagnostics, run as users run them."""

import contextlib
import re
import signal
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

import common
import dreamerv3
import ne_dreamer
import tasksense
from helpers import (
    ROOT,
    make_empty_replay,
    make_fork,
    make_learner,
    make_random_batch,
    make_tiny_agent,
    make_toy_flags,
    read_all_files,
    read_metrics,
    run_main,
    run_python,
)
from three_dreamers import benchmark
from three_dreamers.call_count import count_calls
from three_dreamers.console import UserError
from three_dreamers.probes import attention, episodes, figure2, memory, offline, pose, posthoc_decoder, record
from three_dreamers.rng import RngState, RngStream, derive_seed
from three_dreamers.signals import ShutdownRequested
from three_dreamers.training.checkpointer import Checkpointer

MEMORY = "gym/tools.memory_env:Memory-v0"


@pytest.mark.slow
def test_the_posthoc_decoder_learns_from_a_forks_run_and_leaves_it_unmodified(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (tmp_path / "gone.py").write_bytes((ROOT / "ne_dreamer.py").read_bytes())
    assert run_python(tmp_path / "gone.py", *make_toy_flags(tmp_path / "run", "--total-timesteps", 40)).returncode == 0
    (tmp_path / "gone.py").unlink()
    before = read_all_files(tmp_path / "run")
    result = run_python("tools/posthoc_decoder.py", tmp_path / "run", "--envs", 2, "--steps", 64, "--updates", 100)
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"per frame: ([\d.]+)", result.stdout)[1]) < 1000  # an untrained decoder is near 2,500
    assert Image.open(tmp_path / "run/posthoc/states.png").height == 34 + 3 * 196 - 4
    after = read_all_files(tmp_path / "run")
    assert {path: data for path, data in after.items() if "/posthoc/" not in path} == before


@pytest.mark.slow
def test_the_benchmark_reports_each_part(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "sky.png")
    argv = ["--scripts", "tasksense", "--modes", "eager", "--seconds", 0.01, "--parts", "update", "envs", "run"]
    flags = ["--preset", "debug", "--device", "cpu", "--action-repeat", 50, "--train-ratio", 4, "--horizon", 3]
    flags += ["--backgrounds", tmp_path, "--image-size", 32, "--batch-size", 2, "--batch-length", 4]
    result = run_python("tools/benchmark.py", *argv, "--", *flags)
    assert result.returncode == 0, result.stderr
    for name in ("GFLOP/s", "first update s", "update ms", "act ms", "peak GB", "frames/s", "steps/s"):
        values = re.findall(rf"{name} ([\d,.]+)", result.stdout)
        assert values, name
        assert all(float(value.replace(",", "")) > 0 for value in values), name


@pytest.mark.slow
def test_the_benchmark_counts_the_calls_of_each_recurrent_step():
    def loss(self, batch):
        noise = common.uniform(batch, common.LATENTS)
        inputs = torch.zeros(2, 6, self.size.embed), batch.prev_action, batch.is_first, noise
        states, logits = common.scan(self, self.rssm.observe, batch.start, *inputs)
        for _ in range(5):
            self.imagine(batch.start)
        return states, {"dyn": states.sum() + logits.sum()}, {}

    torch.compiler.reset()
    script = make_fork(dreamerv3, loss=loss, imagine=lambda self, start: start.view(-1).sin())
    counts = count_calls(make_learner(script, amp=True))
    products_per_step = 7
    assert products_per_step < counts["recurrence forward"] / 6 < 22
    assert products_per_step < counts["recurrence backward"] / 5 < 22
    assert counts["imagination"] == 5
    assert counts["rest"] > 20


@pytest.mark.slow
def test_the_benchmark_times_replay(capsys):
    flags = ["--preset", "debug", "--device", "cpu", "--env-id", "gym/toy_envs:Counter-v0"]
    benchmark.time_replay("dreamerv3", flags, 200, benchmark.Options(seconds=0.01))
    pattern = r"replay of 200 steps +sample ms (\S+) +write back ms (\S+) +kB/step (\S+)"
    sample, write_back, size = map(float, re.search(pattern, capsys.readouterr().out).groups())
    assert min(sample, write_back) > 0
    assert 64 * 64 * 3 / 1000 < size < 16


def test_logit_gradients_use_a_scheduled_loss_scale_at_the_update_count():
    agent = make_tiny_agent(tasksense)
    batch = make_random_batch(agent)
    agent.update_count.fill_(3)
    gradients = []
    for scale in (1.0, lambda update_count: 2.0 * update_count):
        torch.manual_seed(0)
        agent.scales["sparse"] = scale
        gradients.append(attention.compute_logit_gradients(agent, batch)["sparse"])
    assert gradients[0].any()
    torch.testing.assert_close(gradients[1], 6 * gradients[0])


def test_auroc_counts_ordered_pairs_and_ties_count_half(capsys):
    torch.manual_seed(0)
    theta = torch.randint(5, (6, 10)).float()
    region = torch.randint(3, (6, 10))
    attention.print_attention_scores(theta, region == 1, region == 2)
    pairs = (theta[region == 1][:, None] - theta[region == 0]).sign()
    assert f"AUROC, trunk against the rest: {(pairs.mean() + 1) / 2:.3f};" in capsys.readouterr().out


@pytest.mark.slow
def test_attention_is_scored_against_where_the_agent_is(tmp_path, capsys):
    run_main(tasksense, "--preset", "debug", "--action-repeat", 100, "--workers", 0, "--run-dir", tmp_path)
    checkpoint, middle = torch.load(tmp_path / "checkpoint.pt"), torch.full((8, 8), -5.0)
    middle[3:6, 1:7] = 5  # where the camera keeps the cheetah
    checkpoint["weights"] |= {"attention.6.weight": torch.zeros(256, 64), "attention.6.bias": middle.flatten()}
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    run_main(attention, tmp_path, "--episodes", 2, "--gradients")
    output = capsys.readouterr().out
    trained, best = re.search(r"agent against the rest: (.*); .*: (.*)", output).groups()
    assert 0.85 < float(trained) <= float(best)
    gradient = float(re.search(r"sparse loss: on the agent (\S+),", output)[1])
    assert gradient == pytest.approx(-0.1 / 64 * 0.00665, rel=0.05)  # the sigmoid's slope at 5 and at -5


@pytest.mark.slow
def test_figure_2_has_a_row_for_each_run_with_the_attention_over_the_frame(tmp_path):
    flags = ["--preset", "debug", "--action-repeat", 100, "--workers", 0, "--total-timesteps", 200]
    for name, logit in (("attended", 20), ("masked", -20)):
        run_main(tasksense, *flags, f"--initial-logit={logit}", "--run-dir", tmp_path / name)
    run_main(figure2, tmp_path / "attended", tmp_path / "masked", "--step", 3, "--out", tmp_path / "figure.png")
    figure = Image.open(tmp_path / "figure.png")
    column = figure.width - 3 * 260 + 10  # in the sky of the second of four panels
    attended, masked = (figure.getpixel((column, figure.height - 250 - 260 * row)) for row in (1, 0))
    assert attended[0] > attended[1] + 80
    assert len(set(masked)) == 1
    for argv, message in (["--labels", "a", "b"], "one label for each"), (["--step", 11], "from 0 to 10"):
        with pytest.raises(UserError, match=message):
            run_main(figure2, tmp_path / "attended", *argv)


@pytest.mark.slow
def test_offline_training_fits_the_world_model_to_the_recording_and_leaves_the_actor(tmp_path):
    file, flags = tmp_path / "steps.pt", make_toy_flags(tmp_path / "run", "--train-ratio", 1)
    run_main(record, file, "--", *flags)
    run_main(offline, "dreamerv3", file, "--", *flags)
    steps, saved = torch.load(file)["steps"], torch.load(tmp_path / "run/checkpoint.pt")
    agent, args = common.load(tmp_path / "run", dreamerv3.Agent)
    replay = make_empty_replay(args, agent.actions)
    Checkpointer(tmp_path / "run", replay).load_replay(saved["replay"])
    assert replay.row_count == 120
    assert all(torch.equal(replay.data[name][:120], x) for name, x in steps.items())
    assert saved["optimizer"]["count"] == 240 // 8
    with RngState(derive_seed(args.seed, RngStream.LEARNING)):
        initial = dreamerv3.Agent(args, agent.actions).state_dict()
    moved = {name.split(".")[0] for name, x in agent.state_dict().items() if not torch.allclose(x, initial[name])}
    assert moved == {"encoder", "rssm", "decoder", "reward", "cont", "update_count"}

    with pytest.raises(UserError, match="must be a new file"):
        run_main(record, file)
    run_main(dreamerv3, *make_toy_flags(tmp_path / "online", "--total-timesteps", 40))
    with pytest.raises(UserError, match="holds a run on other episodes"):
        run_main(offline, "dreamerv3", file, "--", *make_toy_flags(tmp_path / "online"))
    with pytest.raises(UserError, match="--num-envs is 2 in .*steps.pt"):
        run_main(offline, "dreamerv3", file, "--", *make_toy_flags(tmp_path / "other", "--num-envs", 3))
    with pytest.raises(UserError, match="not made by record.py"):
        run_main(offline, "dreamerv3", tmp_path / "run/checkpoint.pt")


def test_offline_training_accepts_a_recording_that_was_extended_to_fill_a_batch(tmp_path):
    flags = make_toy_flags(tmp_path / "run", "--total-timesteps", 16)
    run_main(record, tmp_path / "steps.pt", "--", *flags, "--batch-size", 32)
    run_main(offline, "dreamerv3", tmp_path / "steps.pt", "--", *flags)
    assert "losses/image" in read_metrics(tmp_path / "run")[-1]


def test_an_offline_run_resumes_only_offline(tmp_path, monkeypatch, capsys):
    flags = make_toy_flags(tmp_path / "run", "--total-timesteps", 40)
    run_main(record, tmp_path / "steps.pt", "--", *flags)
    with monkeypatch.context() as patch:
        patch.setattr(offline.OfflineRun, "update", Mock(side_effect=ShutdownRequested(signal.SIGTERM)))
        with pytest.raises(SystemExit):
            run_main(offline, "dreamerv3", tmp_path / "steps.pt", "--", *flags)
    assert "repeat the offline.py command" in capsys.readouterr().out
    for total_timesteps in (40, 80):  # stopped, and then finished
        before = read_all_files(tmp_path / "run")
        with pytest.raises(UserError, match="is an offline run. To resume, repeat the offline.py command"):
            run_main(dreamerv3, *flags, "--total-timesteps", total_timesteps)
        assert read_all_files(tmp_path / "run") == before
        with contextlib.suppress(SystemExit):
            run_main(offline, "dreamerv3", tmp_path / "steps.pt", "--", *flags)
    assert read_metrics(tmp_path / "run")[-1]["charts/updates"] == 40 * 0.5 // 8


def write_backgrounds(directory, color):
    directory.mkdir()
    Image.new("RGB", (8, 8), color).save(directory / "0.png")
    return directory


@pytest.mark.slow
def test_a_recording_and_its_run_can_be_used_after_their_backgrounds_moved(tmp_path):
    flags = ["--preset", "debug", "--workers", 0, "--action-repeat", 100, "--total-timesteps", 200, "--image-size", 32]
    run_main(record, tmp_path / "steps.pt", "--", *flags, "--backgrounds", write_backgrounds(tmp_path / "old", "red"))
    (tmp_path / "old").rename(tmp_path / "new")
    argv = ["dreamerv3", tmp_path / "steps.pt", "--", *flags, "--run-dir", tmp_path / "run"]
    with pytest.raises(UserError, match="--backgrounds .*old does not exist"):
        run_main(offline, *argv)
    with pytest.raises(UserError, match="--backgrounds is .*old in .*steps.pt, not none"):
        run_main(offline, *argv, "--backgrounds", "none")
    with pytest.raises(UserError, match="--backgrounds .*other does not hold the images of the recording"):
        run_main(offline, *argv, "--backgrounds", write_backgrounds(tmp_path / "other", "blue"))
    run_main(offline, *argv, "--backgrounds", tmp_path / "new")

    (tmp_path / "new").rename(tmp_path / "newer")
    argv = [tmp_path / "run", "--envs", 1, "--steps", 2, "--updates", 1]
    with pytest.raises(UserError, match="--backgrounds .*new does not exist"):
        run_main(posthoc_decoder, *argv)
    run_main(posthoc_decoder, *argv, "--backgrounds", tmp_path / "newer")
    assert (tmp_path / "run/posthoc/states.png").exists()


@pytest.mark.parametrize(
    "module, settings, options",
    [
        (attention, {}, ["--episodes", 256]),
        (pose, {}, ["--episodes", 256]),
        (posthoc_decoder, {}, ["--envs", 256, "--steps", 5000]),
        (memory, {"env_id": MEMORY}, ["--envs", 1024, "--steps", 100_000]),
    ],
)
def test_a_rollout_that_exceeds_the_memory_is_rejected(module, settings, options, monkeypatch):
    load_run = Mock(return_value=(Mock(), tasksense.Args(**settings)))
    monkeypatch.setattr(module if hasattr(module, "load_run") else episodes, "load_run", load_run)
    monkeypatch.setattr("three_dreamers.commands.get_host_memory", lambda: 5e9)
    with pytest.raises(UserError, match=f"^{options[0]} {options[1]} .*GB; the limit is 4.0 GB"):
        run_main(module, "run", *options)


def test_the_probe_finds_a_cue_only_while_the_state_encodes_it():
    torch.manual_seed(0)
    cue, age = torch.randint(2, (200, 8)), torch.randint(-1, 10, (200, 8))
    states = torch.randn(200, 8, 5)
    states[..., 0] += 5 * (2 * cue - 1) * (age < 5)
    correct, age = memory.evaluate_probe(states, cue, age), age[:, 4:]
    assert correct[age < 5].all()
    assert abs(correct[age >= 5].float().mean() - 0.5) < 0.1


@pytest.mark.parametrize("rank", [0, 1, 7])
def test_effective_rank_counts_equal_directions(rank):
    points = torch.eye(10) * (torch.arange(10) < rank)
    assert memory.compute_effective_rank(3 + torch.cat([points, -points])) == pytest.approx(rank)


def test_the_cue_is_labeled_as_visible_when_it_changes_the_frame():
    torch.manual_seed(0)
    observations, cue, age = memory.collect_random_steps(common.Args(MEMORY, action_repeat=1, workers=0), 8, 150)
    views = torch.stack([obs.image for obs in observations]).flatten(0, 1).unique(dim=0, return_inverse=True)[1]
    cue, seen = cue.flatten().bool(), age.flatten() == 0
    assert not set(views[seen & cue].tolist()) & set(views[seen & ~cue].tolist())
    assert set(views[~seen & cue].tolist()) & set(views[~seen & ~cue].tolist())
    assert (age[torch.stack([obs.is_first for obs in observations])] <= 0).all()
    assert age.max() > 10


def test_only_each_first_episode_counts_toward_the_outcomes():
    is_last = torch.tensor([[0, 1, 1], [1, 0, 1], [0, 0, 1], [1, 0, 0]]).bool()
    is_terminal = torch.tensor([[0, 1, 1], [1, 0, 1], [0, 0, 0], [1, 0, 0]]).bool()
    reward = torch.tensor([[0, 0.9, 0], [0, 0, 0.5], [0, 0, 0], [0.3, 0, 0]])
    assert memory.compute_outcomes(common.Obs(None, reward, None, None, is_last, is_terminal)) == (0.5, 0.25, 0.25)


@pytest.mark.slow
def test_memory_reports_each_run_beside_an_untrained_one(tmp_path, capsys):
    run_main(ne_dreamer, *make_toy_flags(tmp_path, "--env-id", MEMORY, "--total-timesteps", 40, "--eval-episodes", 1))
    checkpoint = torch.load(tmp_path / "checkpoint.pt")
    checkpoint["weights"]["actor.logits.6.bias"][0] = 100  # it turns on the spot, and so reaches neither object
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    run_main(memory, tmp_path, "--envs", 8, "--steps", 50, "--episodes", 4, "--device", "cpu")
    trained, untrained = capsys.readouterr().out.split("\nuntrained\n")
    assert "right object 0%, wrong object 0%, neither 100%" in trained
    assert "over 4 episodes" in untrained


def test_a_script_without_a_world_model_is_rejected():
    with pytest.raises(UserError, match="drqv2.py has no world model"):
        run_main(offline, "drqv2", "steps.pt")
