"""Each optimized function against its reference implementation, and the invariants of the shared math."""

import math

import pytest
import torch
import torch.nn.functional as F

import common
import dreamerv3
from helpers import (
    SCRIPTS,
    compute_gradients,
    compute_relative_error,
    get_modules_with_gradient,
    get_step,
    make_learner,
    make_random_batch,
    make_tiny_agent,
)
from three_dreamers.ops.math import compute_percentiles


def assert_same_function(optimized, reference, *inputs):
    results = []
    for function in (optimized, reference):
        output = function(*inputs)
        results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
    assert max(compute_relative_error(a, b) for a, b in zip(*results, strict=True)) < 1e-5


def test_a_linear_layer_with_few_inputs_equals_matmul():
    linear, x = common.Linear(6, 20), torch.randn(4, 3, 6, requires_grad=True)
    assert_same_function(lambda x, _: linear(x), torch.matmul, x, linear.weight)


@pytest.mark.parametrize("shape", [(16, 64), (6, 100), (7, 64), (3, 300)])
def test_in_parts_equals_an_unchunked_call(shape):
    x = torch.randn(*shape, 2)
    assert torch.equal(common.in_parts(lambda x: x.cumsum(1), x), x.cumsum(1))


def test_a_shared_input_equals_a_copy_for_each_block():
    torch.manual_seed(0)
    layer = common.BlockLinear(common.BLOCKS * (3 + 5), 32)
    x, shared = torch.randn(2, common.BLOCKS, 3, requires_grad=True), torch.randn(2, 5, requires_grad=True)

    def reference(x, shared, _):
        return layer(torch.cat([x, shared[:, None].expand(-1, common.BLOCKS, -1)], -1))

    assert_same_function(lambda x, shared, _: layer(x, shared), reference, x, shared, layer.weight)


def test_scan_equals_a_plain_loop():
    agent = make_tiny_agent(dreamerv3)
    batch, embed = make_random_batch(agent), torch.randn(2, 6, agent.size.embed, requires_grad=True)
    noise = common.uniform(batch, common.LATENTS)

    def reference(embed, *_):
        state, outputs = batch.start, []
        for t in range(6):
            step = embed[:, t], batch.prev_action[:, t], batch.is_first[:, t], noise[:, t]
            state, logits = agent.rssm.observe(state, *step)
            outputs.append(torch.cat([state, logits], -1))
        return torch.stack(outputs, 1)

    def optimized(embed, *_):
        inputs = embed, batch.prev_action, batch.is_first, noise
        return torch.cat(common.scan(agent, agent.rssm.observe, batch.start, *inputs), -1)

    weights = [param for name, param in agent.rssm.named_parameters() if "prior" not in name]
    assert_same_function(optimized, reference, embed, *weights)


def test_scan_counts_an_output_that_is_computed_from_the_new_state_once():
    torch.manual_seed(0)
    layer, start, inputs = common.Linear(12, 12), torch.randn(2, 12), torch.randn(2, 5, 12, requires_grad=True)

    def step(state, x):
        state = (layer(state) + x).tanh()
        return state, layer(state)

    assert_same_function(
        lambda x, _: torch.cat(common.scan(layer, step, start, x)),
        lambda x, _: torch.cat(common.loop(step, start, x)),
        inputs,
        layer.weight,
    )


@pytest.mark.parametrize("length", [2, 3, 16, 64])
def test_lambda_return_equals_its_recursion(length):
    torch.manual_seed(length)
    reward, value = torch.randn(2, length, 9)
    cont, lambdas = torch.rand(2, length, 9) * (torch.rand(2, length, 9) > 0.1)
    expected = [value[-1]]
    for t in reversed(range(1, length)):
        expected.insert(0, reward[t] + cont[t] * ((1 - lambdas[t]) * value[t] + lambdas[t] * expected[0]))
    assert compute_relative_error(common.lambda_return(reward, cont, value, lambdas), torch.stack(expected[:-1])) < 1e-5


@pytest.mark.parametrize("count", [1, 2, 21, 1000])
def test_percentiles_equal_quantile(count):
    x = torch.randn(count, generator=torch.Generator().manual_seed(count))
    assert compute_relative_error(compute_percentiles(x, 5, 95), x.quantile(torch.tensor([0.05, 0.95]))) < 1e-5


def test_two_hot_targets_sum_to_one_and_keep_their_value():
    torch.manual_seed(0)
    head = common.TwoHot(4, 4, 1)
    target = torch.cat([torch.randn(200) * torch.logspace(-3, 7, 200), head.bins, torch.tensor([1e12, -1e12])])
    logits = torch.zeros(len(target), common.BINS, requires_grad=True)
    head.loss(logits, target).sum().backward()
    weights = 1 / common.BINS - logits.grad
    weights = weights * (weights > 1e-6)
    assert torch.allclose(weights.sum(-1), torch.tensor(1.0), atol=1e-5)
    assert (weights > 0).sum(-1).max() == 2
    assert torch.allclose(weights @ head.bins, target.clamp(head.bins[0], head.bins[-1]), rtol=1e-4, atol=1e-6)


def test_samples_follow_their_distributions():
    torch.manual_seed(0)
    probs = torch.tensor([0.1, 0.0, 0.6, 0.3])
    samples = common.sample_onehot(probs.expand(50_000, 4))
    assert samples.sum(-1).eq(1).all()
    assert (samples.mean(0) - probs).abs().max() < 0.01
    assert common.sample_onehot(probs * 0.999, torch.tensor(0.9999)).tolist() == [0, 0, 0, 1]  # probs sum to below 1
    normal = common.sample_normal(torch.full((50_000,), 2.0), torch.tensor(0.5))
    assert abs(normal.mean() - 2) < 0.01
    assert abs(normal.std() - 0.5) < 0.01


def test_weight_initialization():
    torch.manual_seed(0)
    agent = dreamerv3.Agent(dreamerv3.Args(), common.Actions(6, False))
    for module, expected_std in [
        (agent.rssm.from_h[0], 1 / math.sqrt(2048)),
        (agent.rssm.mix, 1 / math.sqrt(2048 + 8 * 768)),
        (agent.rssm.gates, 1 / math.sqrt(2048)),
        (agent.encoder.stages[2], 1 / math.sqrt(25 * 32)),
        (agent.decoder.convs[1], 1 / math.sqrt(25 * 64)),
        (agent.actor.mean, 0.01 / math.sqrt(256)),
    ]:
        weight = module.weight.detach() / expected_std
        assert abs(weight.std() - 1) < 0.05
        assert 2.1 < weight.abs().max() <= 2 * 1.1368 + 1e-5
        assert not module.bias.any()
    for head in (agent.reward, agent.critic, agent.slow_critic):
        assert not head.mean(head(torch.randn(8, agent.size.state))).any()


@pytest.mark.parametrize("script", SCRIPTS)
def test_inputs_before_a_reset_do_not_affect_the_states_after_it(script):
    agent = make_tiny_agent(script)
    batch = make_random_batch(agent)
    changed = batch.map(torch.clone)
    changed.start = batch.start.flip(0)
    changed.image[0, :3] //= 2
    changed.prev_action[0, :4] *= -1
    states = []
    for x in (batch, changed):
        torch.manual_seed(0)
        states.append(agent.world_loss(x)[0][0])
    assert torch.equal(states[0][3:], states[1][3:])
    assert not torch.equal(states[0][2], states[1][2])


@pytest.mark.parametrize("script", SCRIPTS)
def test_acting_and_training_infer_the_same_states(script, monkeypatch):
    monkeypatch.setattr(common, "sample_onehot", lambda p, noise=None: F.one_hot(p.argmax(-1), p.shape[-1]).float())
    agent = make_tiny_agent(script, **({"stochastic_attention": False} if script.__name__ == "tasksense" else {}))
    batch, policy = make_random_batch(agent), common.Policy(agent, 2)
    policy.state.copy_(batch.start)
    for t, expected in enumerate(agent.world_loss(batch)[0].unbind(1)):
        policy(get_step(batch, t))
        assert compute_relative_error(policy.state, expected) < 1e-5


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_trainable_parameter_is_updated_under_amp(script):
    learner = make_learner(script, amp=True)
    common.Policy(learner.agent, 2)(get_step(make_random_batch(learner.agent), 0))
    before = {name: weight.clone() for name, weight in learner.optimizer.weights.items()}
    learner.optimizer.count.fill_(1000)
    learner.update()
    for name, weight in learner.optimizer.weights.items():
        param = learner.agent.get_parameter(name)
        assert weight.dtype == torch.float32, name
        assert not torch.equal(weight, before[name]), name
        assert param.dtype == torch.float32
        assert torch.equal(param, weight)


def test_the_slow_critic_is_an_ema_of_the_updated_critic():
    learner = make_learner(dreamerv3, amp=True, learning_rate=1.0)
    learner.optimizer.count.fill_(1000)
    before = learner.agent.slow_critic.mlp[0].weight.clone()
    learner.update()
    expected = 0.98 * before + 0.02 * learner.optimizer.weights["critic.mlp.0.weight"]
    assert compute_relative_error(learner.agent.slow_critic.mlp[0].weight, expected) < 1e-6


def test_rec_scale_scales_only_the_image_loss():
    learner = make_learner(dreamerv3, rec_scale=0.0)
    learner.update()
    assert all(grad.any() != name.startswith("decoder") for name, grad in learner.optimizer.grads.items())


def test_only_the_replay_critic_loss_trains_the_world_model():
    agent = make_tiny_agent(dreamerv3)
    batch = make_random_batch(agent)
    for term, expected in {"policy": {"actor"}, "value": {"critic"}, "repval": {"critic", "rssm", "encoder"}}.items():
        grads = compute_gradients(agent, agent.loss(batch)[1][term].mean())
        assert get_modules_with_gradient(grads) == expected
