"""The preconditions of CUDA graph capture, checked on a CPU; and compiled results against eager ones."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

import common
import ne_dreamer
import tasksense
from helpers import (
    CONTINUOUS,
    DISCRETE,
    SCRIPTS,
    VARIANTS,
    NoHostData,
    compute_relative_error,
    get_step,
    make_learner,
    make_random_batch,
    make_toy_flags,
    read_metrics,
    run_main,
    run_python,
)
from three_dreamers.ops import conv
from three_dreamers.ops.compile import dry_run, enable_compile
from three_dreamers.ops.scan import scan


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture(autouse=True)
def force_two_pass_scan(monkeypatch):
    """Make TaskSense take its CUDA code path."""
    monkeypatch.setattr(common, "scan", lambda *args, two_pass=True: scan(*args))


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["Counter", "Bounded"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_has_no_graph_break_and_compiles_only_in_its_first_update(script, env_id, tmp_path, monkeypatch):
    if env_id == "Counter":  # covers the convolutions' GPU code path; Bounded covers the CPU one
        monkeypatch.setattr(conv, "is_float32_on_cpu", lambda x, weight: False)
    stats_per_update, update = [], common.Learner.update
    monkeypatch.setattr(common.Env, "limit", 20)
    monkeypatch.setattr(
        common.Learner, "update", lambda self: (update(self), stats_per_update.append(counters["stats"].copy()))
    )
    with torch.compiler.set_stance(force_backend="eager"):  # tracing is under test here, not code generation
        run_main(script, *make_toy_flags(tmp_path, "--compile", "--env-id", f"gym/toy_envs:{env_id}-v0"))
    assert not counters["graph_break"]
    assert len(stats_per_update) > 10
    assert "eval/return" in read_metrics(tmp_path)[-1]
    assert counters["stats"]["unique_graphs"] == stats_per_update[0]["unique_graphs"] >= 6


@pytest.mark.slow
@pytest.mark.parametrize("actions", [CONTINUOUS, DISCRETE])
@pytest.mark.parametrize("script, settings", VARIANTS)
def test_update_and_policy_run_on_fake_tensors(script, settings, actions):
    learner = make_learner(script, actions=actions, amp=True, horizon=3, **settings)
    learner.update()  # the first update validates the agent on the host, and is never captured
    with FakeTensorMode(allow_non_fake_inputs=True), NoHostData():
        learner.update()
        learner.update()
        action = common.Policy(learner.agent, 2).act(get_step(learner.replay.sample()[0], 0).fields())
        with pytest.raises(AssertionError, match="reads a value"):  # a host read above would have raised too
            action.sum().item()
    assert isinstance(action, FakeTensor)
    assert action.shape == (2, actions.width)
    assert learner.metrics.count == 3  # every update ran to its end
    assert learner.optimizer.count == 1  # and only the first one had real tensors to write to


@pytest.mark.parametrize("script", SCRIPTS)
def test_state_is_only_updated_in_place(script):
    learner = make_learner(script, amp=True)
    policy, obs = common.Policy(learner.agent, 2), get_step(make_random_batch(learner.agent), 0)

    def get_data_pointers():
        owners = [learner, learner.metrics, learner.optimizer, learner.replay, policy, *learner.agent.modules()]
        tensors = [x for owner in owners for x in vars(owner).values() if isinstance(x, torch.Tensor)]
        return [x.data_ptr() for x in (*tensors, *learner.agent.state_dict().values(), *learner.replay.data.values())]

    learner.update()
    before = get_data_pointers()
    for _ in range(2):
        policy(obs)
        learner.replay.add(obs, policy.state)
        learner.update()
        learner.metrics.pop_means()
    assert get_data_pointers() == before


def sample_onehot_with_fixed_noise(probs, noise=None, sample=common.sample_onehot):
    """Default `noise` to a constant, because compiled and eager code use different random number generators."""
    return sample(probs, torch.full_like(probs[..., 0], 0.4) if noise is None else noise)


@pytest.mark.slow
@pytest.mark.parametrize(  # test_parity.py compiles DreamerV3
    "script, code_path", [(tasksense, "cuda"), (tasksense, "cpu"), (ne_dreamer, "cpu")]
)
def test_compiled_equals_eager(script, code_path, monkeypatch):
    if code_path == "cpu":
        monkeypatch.setattr(common, "scan", scan)  # undoes force_two_pass_scan
    monkeypatch.setattr(common, "sample_normal", lambda mean, std: mean + std / 2)
    monkeypatch.setattr(common, "sample_onehot", sample_onehot_with_fixed_noise)
    # Rounding can change the max pool's argmax, so use average pooling. test_parity.py covers the max pool.
    monkeypatch.setattr(conv, "max_pool", lambda x: conv.to_patches(x).mean((3, 4)))
    eager, compiled = (make_learner(script, compile=x) for x in (False, True))
    for learner in (eager, compiled):
        torch.manual_seed(0)
        learner.update()
    assert counters["stats"]["unique_graphs"] >= 6
    assert compiled.metrics.pop_means() == pytest.approx(eager.metrics.pop_means(), rel=1e-4)
    errors = {
        name: compute_relative_error(compiled.optimizer.grads[name], grad)
        for name, grad in eager.optimizer.grads.items()
    }
    errors.pop("transformer.head.3.bias", None)  # its true gradient is 0
    assert max(errors.values()) < 1e-4


@pytest.mark.slow
def test_a_dry_run_returns_placeholders_and_later_calls_the_real_values(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    function, x, results = common.compiled(lambda x: (3 * x).cos()), torch.randn(5, 7), []
    assert dry_run(lambda: results.append(function(x)), x.device)
    assert torch.equal(results[0], torch.zeros(5, 7))
    with enable_compile(True):
        assert torch.allclose(function(x), (3 * x).cos(), atol=1e-6)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_a_missing_compiler_is_reported_and_training_runs_eagerly(tmp_path):
    environment = {"CXX": str(tmp_path / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = run_python("dreamerv3.py", *make_toy_flags(tmp_path / "run", "--compile"), **environment)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("runs eagerly") == 1, result.stderr
    assert "losses/total" in read_metrics(tmp_path / "run")[-1]
