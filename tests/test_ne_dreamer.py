"""NE-Dreamer against a slow, literal transcription of the write-up's formulas."""

import dataclasses

import pytest
import torch

import common
import ne_dreamer
from helpers import (
    CONTINUOUS,
    DISCRETE,
    compute_gradients,
    compute_relative_error,
    get_modules_with_gradient,
    make_random_batch,
    make_tiny_agent,
    make_toy_flags,
    run_main,
)
from three_dreamers.console import UserError


def apply_reference_transformer(transformer, tokens):
    """Return the output at the last of `tokens`, with causal attention computed one token at a time."""
    for block in transformer.blocks:
        qkv, outputs = [block.qkv(token).view(3, 4, -1) for token in tokens], []
        for index, token in enumerate(tokens):
            past = torch.stack(qkv[: index + 1])
            weights = ((past[:, 1] * qkv[index][0]).sum(-1, keepdim=True) / 64**0.5).softmax(0)
            token = token + block.out((weights * past[:, 2]).sum(0).flatten())
            outputs.append(token + block.feed(token))
        tokens = outputs
    return transformer.head(tokens[-1])


def compute_reference_losses(agent, batch, noise):
    args, predictions, targets, terms = agent.args, [], [], {name: [] for name in ("rew", "con", "dyn", "rep")}
    batch_size, length = batch.reward.shape
    for b in range(batch_size):
        s, tokens, e = batch.start[b], [], agent.encoder(batch.image[b] / 255)
        for t in range(length):
            a = batch.prev_action[b, t]
            if batch.is_first[b, t]:
                s, a, tokens = torch.zeros_like(s), torch.zeros_like(a), []
            h = agent.rssm.compute_deter(s[None], a[None])[0]
            posterior = agent.rssm.posterior_net(torch.cat([h, e[t]]))
            s = agent.rssm.sample_state(h[None], posterior[None], noise[b, t][None])[0]
            dyn, rep, _ = common.kl_losses(posterior, agent.rssm.prior_net(h), 1.0)
            terms["dyn"].append(dyn)
            terms["rep"].append(rep)
            terms["rew"].append(agent.reward.loss(agent.reward(s), batch.reward[b, t]))
            terms["con"].append(common.continue_loss(agent.cont(s), batch.is_terminal[b, t], 1 - 1 / 333))

            current_prediction = next_prediction = s @ agent.projector.weight if args.projector else s
            if args.transformer:
                model, a_t = agent.transformer, batch.prev_action[b, min(t + 1, length - 1)].clamp(-1, 1)
                tokens.append(model.state_token(current_prediction) + model.positions[2 * t])
                current_prediction = apply_reference_transformer(model, tokens)
                tokens.append(model.action_token(a_t) + model.positions[2 * t + 1])
                next_prediction = apply_reference_transformer(model, tokens)
            if not args.next_step:
                predictions.append(current_prediction)
                targets.append(e[t].detach())
            elif t + 1 < length and not batch.is_first[b, t + 1]:
                predictions.append(next_prediction)
                targets.append(e[t + 1].detach())
    p, y = ((x - x.mean(0)) / (x.std(0) + 1e-8) for x in (torch.stack(predictions), torch.stack(targets)))
    c = p.T @ y / len(p)
    ne = (1 - c.diag()).square().sum() + args.redundancy_scale * (c - c.diag().diag()).square().sum()
    return {name: torch.stack(values).mean() for name, values in terms.items()} | {"ne": ne}


@pytest.mark.parametrize(
    "actions, settings",
    [
        (CONTINUOUS, {}),
        (DISCRETE, {"redundancy_scale": 0.01}),
        (CONTINUOUS, {"transformer": False}),
        (CONTINUOUS, {"next_step": False}),
        (CONTINUOUS, {"projector": False}),
        (CONTINUOUS, {"transformer": False, "next_step": False, "ne_scale": 0.05}),
    ],
)
def test_losses_and_gradients_equal_the_formulas(actions, settings, float64):
    agent = make_tiny_agent(ne_dreamer, actions, **settings)
    batch = make_random_batch(agent)
    torch.manual_seed(2)
    expected = compute_reference_losses(agent, batch, common.uniform(batch, 32))
    torch.manual_seed(2)
    actual = {name: term.mean() for name, term in agent.world_loss(batch)[1].items()}
    assert actual.keys() == expected.keys()
    assert max(compute_relative_error(actual[name], expected[name]) for name in expected) < 1e-9
    scales = {"ne": settings.get("ne_scale", 1), "rep": 0.1}
    expected = compute_gradients(agent, sum(scales.get(name, 1) * term for name, term in expected.items()))
    actual = compute_gradients(agent, sum(agent.scales[name] * term for name, term in actual.items()))
    output_bias = "transformer.head.3.bias"  # standardization cancels it, so its gradient is only rounding error
    assert max(compute_relative_error(actual[name], expected[name]) for name in expected if name != output_bias) < 1e-9


def test_the_target_gets_no_gradient(monkeypatch):
    agent, scan = make_tiny_agent(ne_dreamer), common.scan
    monkeypatch.setattr(common, "scan", lambda *args: [x.detach() for x in scan(*args)])
    grads = compute_gradients(agent, agent.world_loss(make_random_batch(agent))[1]["ne"])
    assert get_modules_with_gradient(grads) == {"projector", "transformer"}


@pytest.mark.parametrize("next_step", [True, False])
def test_a_prediction_depends_on_exactly_the_past_of_its_episode(next_step):
    agent = make_tiny_agent(ne_dreamer, next_step=next_step)
    batch = make_random_batch(agent)  # sequence 0 resets at step 3
    for t in (0, 1, 3, 4):
        states, action = torch.randn(2, 6, agent.size.state).requires_grad_(), torch.rand(2, 6, 3).requires_grad_()
        agent.predict(dataclasses.replace(batch, prev_action=action), states)[0, t].square().sum().backward()
        start = 3 * (t >= 3)
        assert states.grad.any(-1).nonzero().tolist() == [[0, i] for i in range(start, t + 1)]
        assert action.grad.any(-1).nonzero().tolist() == [[0, i + 1] for i in range(start, t + next_step)]


@pytest.mark.parametrize("pair_count", [0, 1, 8])
def test_barlow_twins_stays_finite_on_degenerate_batches(pair_count):
    prediction = torch.ones(8, 5, requires_grad=True)
    loss = ne_dreamer.barlow_twins(prediction, torch.randn(8, 5), torch.arange(8) < pair_count, 5e-4)
    loss.backward()
    assert loss == 5
    assert prediction.grad.isfinite().all()


@pytest.mark.parametrize("image_size", [32, 64, 96])
@pytest.mark.parametrize("size", ["1m", "12m", "50m"])
def test_by_default_a_collapsed_embedding_costs_at_least_half_its_width(size, image_size):
    args = common.parse(ne_dreamer.Args, ["--size", size, "--image-size", str(image_size)])
    width = args.model_size.embed
    collapsed = torch.linspace(-1, 1, 256)[:, None].expand(-1, width)
    loss = ne_dreamer.barlow_twins(collapsed, collapsed, torch.ones(256, dtype=torch.bool), args.redundancy_scale)
    assert loss > 0.49 * width  # a prediction that is uncorrelated with the target costs width
    assert (args.redundancy_scale == 5e-4) == (width >= 1024)


def test_an_explicit_or_stored_redundancy_scale_is_not_scaled(tmp_path):
    run_main(ne_dreamer, *make_toy_flags(tmp_path, "--total-timesteps", 20, "--redundancy-scale", 5e-4))
    args = common.parse(ne_dreamer.Args, ["--run-dir", str(tmp_path)])
    assert args.model_size.embed < 1024
    assert args.redundancy_scale == 5e-4


def test_an_image_size_without_an_embedding_is_rejected():
    with pytest.raises(UserError, match="--image-size"):
        common.parse(ne_dreamer.Args, ["--image-size", "8"])
