"""CUDA graph capture and EGL rendering. These tests are skipped without a GPU."""

import json
import random

import pytest
import torch

import common
import dreamerv3
import tasksense
from helpers import (
    ROOT,
    SCRIPTS,
    VARIANTS,
    compute_relative_error,
    get_step,
    make_fork,
    make_learner,
    make_random_batch,
    patch_constructor,
    read_metrics,
    run_python,
)
from parity import check_dreamerv3
from three_dreamers.ops.compile import enable_compile
from three_dreamers.rng import RngState, RngStream, derive_seed

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(autouse=True)
def use_deterministic_cudnn():
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
        yield


def record_weight_history(learner, count=8):
    torch.manual_seed(5)
    history = [torch.nn.utils.parameters_to_vector(learner.agent.parameters()).detach()]
    for _ in range(count):
        learner.update()
        history.append(torch.nn.utils.parameters_to_vector(learner.agent.parameters()).detach())
    return torch.stack(history)


def test_compiled_parity_with_the_authors(monkeypatch):
    check_dreamerv3("continuous", True, "cuda", monkeypatch)


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("script, settings", VARIANTS)
def test_captured_updates_equal_eager_ones(script, settings, amp):
    """Compare each update, to detect repeated noise or a learning rate frozen during warm-up."""
    settings = settings | {"amp": amp, "learning_rate": 1e-2}
    eager, captured = (make_learner(script, "cuda", capture=x, **settings) for x in (False, True))
    expected, actual = record_weight_history(eager).diff(dim=0), record_weight_history(captured).diff(dim=0)
    assert captured.runner.graph is not None
    assert eager.runner.graph is None
    assert max(compute_relative_error(a, b) for a, b in zip(actual[1:], expected[1:], strict=True)) < 1e-3
    assert compute_relative_error(captured.replay.data["h"][:40], eager.replay.data["h"][:40]) < 1e-3
    assert captured.metrics.pop_means() == pytest.approx(eager.metrics.pop_means(), rel=1e-3)


def test_a_compiled_graph_samples_new_noise_at_each_replay():
    learner = make_learner(dreamerv3, "cuda", compile=True, amp=True, replay_device="cpu", learning_rate=0)
    batch, value_losses = learner.replay.sample()[0], set()
    for _ in range(6):
        with enable_compile(True, "cuda"):
            learner.runner(batch.fields())
        learner.metrics.count = 1
        value_losses.add(learner.metrics.pop_means()["losses/value"])
    assert learner.runner.graph is not None
    assert len(value_losses) == 6


def test_captured_updates_equal_eager_ones_with_replay_on_the_host():
    eager, captured = (make_learner(dreamerv3, "cuda", replay_device="cpu", capture=x) for x in (False, True))
    before = captured.replay.data["h"][:40].clone()
    assert compute_relative_error(record_weight_history(captured), record_weight_history(eager)) < 1e-6
    assert compute_relative_error(captured.replay.data["h"][:40], eager.replay.data["h"][:40]) < 1e-4
    assert not torch.equal(captured.replay.data["h"][:40], before)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_captured_policy_samples_new_noise_and_uses_current_weights(script):
    agent = make_learner(script, "cuda", amp=True).agent
    obs, policy = get_step(make_random_batch(agent), 0), common.Policy(agent, 2)
    with torch.no_grad():
        agent.actor.std.bias.fill_(-20)
        actions = [policy(obs) for _ in range(6)]
        assert policy.runner.graph is not None
        assert len({float(action.sum()) for action in actions}) == 6
        for sign in (1, -1):
            agent.actor.mean.bias.fill_(20 * sign)
            assert (policy(obs) - sign).abs().max() < 0.6


def test_a_captured_policy_uses_the_active_rng_state():
    agent = make_learner(dreamerv3, "cuda").agent
    obs, policy = get_step(make_random_batch(agent), 0), common.Policy(agent, 2)
    before, action_sequences = torch.cuda.get_rng_state(), []
    for _ in range(3):  # the first iteration captures the graph
        policy.state.zero_()
        with RngState(derive_seed(1, RngStream.EVALUATION_ACTIONS), agent.device):
            action_sequences.append(torch.stack([policy(obs) for _ in range(4)]))
    assert torch.equal(action_sequences[1], action_sequences[2])
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_failed_capture_continues_eagerly_from_intact_weights(capsys):
    def loss(self, batch):
        batch.reward.sum().item()  # a host read can't be captured
        return dreamerv3.Agent.loss(self, batch)

    script = make_fork(dreamerv3, loss=loss)
    eager, broken = (make_learner(script, "cuda", capture=x, learning_rate=1e-2) for x in (False, True))
    expected, actual = record_weight_history(eager), record_weight_history(broken)
    assert "capture failed" in capsys.readouterr().out
    assert broken.runner.graph is None
    assert int(broken.optimizer.count) == 8
    assert compute_relative_error(actual.diff(dim=0), expected.diff(dim=0)) < 1e-3


def replace_actor(agent):
    torch.manual_seed(0)
    agent.actor = common.NormalActor(agent.size, agent.actions)  # on the CPU


@pytest.mark.parametrize(
    "change",
    [
        lambda agent: agent.actor.body[0].weight.data.mul_(0.5),
        lambda agent: setattr(agent.actor.body[0].weight, "data", 0.5 * agent.actor.body[0].weight.data),
        replace_actor,
        lambda agent: agent.encoder.requires_grad_(False),
        lambda agent: agent.scales.update(rew=100.0),
        lambda agent: agent.rates.update(actor=0.0),
    ],
)
def test_a_change_between_captured_updates_takes_effect(change):
    def add_schedules(agent):
        agent.scales["image"] = lambda update: 0.1**update
        agent.rates["critic"] = lambda update: 0.01 * update

    histories = []
    for capture in (False, True):
        script = patch_constructor(dreamerv3, add_schedules)
        learner = make_learner(script, "cuda", capture=capture, amp=True, learning_rate=1e-2)
        record_weight_history(learner, 5)
        change(learner.agent)
        learner.rebind()
        histories.append(record_weight_history(learner, 5).diff(dim=0))
    assert learner.runner.graph is not None
    assert max(compute_relative_error(a, b) for a, b in zip(*histories, strict=True)) < 1e-3


def test_a_captured_policy_uses_a_replaced_actor():
    agent = make_learner(dreamerv3, "cuda").agent
    obs, policy = get_step(make_random_batch(agent), 0), common.Policy(agent, 2)
    for side in (1, -1):
        replace_actor(agent)
        agent.actor.std.bias.data.fill_(-20)
        agent.actor.mean.bias.data.fill_(20 * side)
        assert max((policy(obs) - side).abs().max() for _ in range(5)) < 0.6
        assert policy.runner.graph is not None


def test_a_policy_that_samples_on_the_host_is_not_captured(capsys):
    script = make_fork(dreamerv3, sample_action=lambda self, features: 0 * features[:, :3] + random.random())
    agent = make_learner(script, "cuda").agent
    obs, policy = get_step(make_random_batch(agent), 0), common.Policy(agent, 2)
    assert len({float(policy(obs)[0, 0]) for _ in range(6)}) == 6
    assert "no CUDA graph is used" in capsys.readouterr().out


@pytest.mark.parametrize("example", ["mppi", "curious_replay", "transformer_core", "state_only", "drqv2"])
def test_an_example_trains_as_cuda_graphs(example, tmp_path):
    result = run_python(ROOT / f"examples/{example}.py", "--preset", "debug", "--run-dir", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "CUDA graph" not in result.stdout
    assert {"eval/return", "losses/total"} <= read_metrics(tmp_path)[-1].keys()


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_trains_with_egl(script, tmp_path):
    result = run_python(script.__file__, "--preset", "debug", "--backgrounds", "synthetic", "--run-dir", tmp_path)
    assert result.returncode == 0, result.stderr
    assert "CUDA graph" not in result.stdout
    assert "GB on cuda" in result.stdout
    assert json.loads((tmp_path / "config.json").read_text())["renderer"].startswith("egl")
    assert {"eval/return", "losses/total"} <= read_metrics(tmp_path)[-1].keys()


def test_a_run_resumes_across_cuda_and_cpu(tmp_path):
    for device, total_timesteps in (("cuda", 200), ("cpu", 400), ("cuda", 600)):
        flags = ["--preset", "debug", "--device", device, "--total-timesteps", total_timesteps, "--run-dir", tmp_path]
        flags += ["--action-repeat", 2]
        result = run_python(tasksense.__file__, *flags, **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}))
        assert result.returncode == 0, result.stderr
    assert [row["step"] for row in read_metrics(tmp_path) if "eval/return" in row] == [200, 400, 600]
