"""TaskSense against a slow, literal transcription of the paper's equations."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

import common
import tasksense
from helpers import (
    CONTINUOUS,
    DISCRETE,
    compute_gradients,
    compute_relative_error,
    get_modules_with_gradient,
    make_learner,
    make_random_batch,
    make_random_states,
    make_tiny_agent,
)


def upsample_nearest(x, size):
    return F.interpolate(x[None, None], size=size, mode="nearest")[0, 0, :, :, None]


def apply_reference_decoder(decoder, state, mask):
    x = decoder.from_h(state[None, :32].view(1, 8, -1)).view(8, 4, 4, -1).permute(1, 2, 0, 3).reshape(4, 4, -1)
    x = x + decoder.from_z(state[32:]).view(4, 4, -1)
    for norm, conv in zip(decoder.norms, decoder.convs, strict=True):
        x = norm(x)
        if mask is not None and len(x) == max(8, len(mask)):
            x = torch.cat([x, upsample_nearest(mask, len(x))], -1)
        x = F.interpolate(x.permute(2, 0, 1)[None], scale_factor=2, mode="nearest")
        x = F.conv2d(x, conv.weight.permute(0, 3, 1, 2), conv.bias, padding=2)[0].permute(1, 2, 0)
    return x.sigmoid()


def compute_reference_losses(agent, batch, noise, mask_noise):
    """Return the mean of each loss term, computed one sequence and one step at a time."""
    args, terms = agent.args, {name: [] for name in ("image", "rew", "con", "dyn", "rep", "sparse", "inverse")}
    for b in range(len(batch.start)):
        s, f_previous = batch.start[b], None
        for t in range(batch.image.shape[1]):
            a = batch.prev_action[b, t].clamp(-1, 1)
            if batch.is_first[b, t]:
                s, a, f_previous = torch.zeros_like(s), torch.zeros_like(a), None
            logits = agent.attention(s.detach()).view(args.lattice, args.lattice)
            theta = torch.sigmoid(logits)  # Eq. 1
            u = mask_noise[b, t].view_as(logits)
            m = torch.sigmoid((logits + u.log() - (1 - u).log()) / args.tau) if args.stochastic_attention else theta
            terms["sparse"].append(theta.sum() / args.lattice**2)  # Eq. 4
            o, m_up = batch.image[b, t] / 255, upsample_nearest(m, 64)
            o_att = torch.cat([o * m_up, m_up], -1)
            f = agent.encoder(o_att[None])[0]
            if f_previous is not None and args.inverse_dynamics:
                terms["inverse"].append((agent.inverse(f - f_previous.detach()) - a).square().sum())  # Eq. 5, 6
            f_previous = f

            h = agent.rssm.compute_deter(s[None], a[None])[0]
            posterior = agent.rssm.posterior_net(torch.cat([h, f]))
            s = agent.rssm.sample_state(h[None], posterior[None], noise[b, t][None])[0]
            if args.mask_as_channel:
                error = apply_reference_decoder(agent.decoder, s, m.detach()) - o_att.detach()  # Eq. 7
            elif args.attended_reconstruction:
                error = m_up.detach() * (apply_reference_decoder(agent.decoder, s, None) - o)  # Eq. 7
            else:
                error = apply_reference_decoder(agent.decoder, s, None) - o
            terms["image"].append(error.square().sum())
            dyn, rep, _ = common.kl_losses(posterior, agent.rssm.prior_net(h), 1.0)
            terms["dyn"].append(dyn)
            terms["rep"].append(rep)
            terms["rew"].append(agent.reward.loss(agent.reward(s), batch.reward[b, t]))
            terms["con"].append(common.continue_loss(agent.cont(s), batch.is_terminal[b, t], 1 - 1 / 333))
    return {name: torch.stack(values).mean() for name, values in terms.items() if values}


@pytest.fixture(params=["one_pass", "two_pass"])
def scan_code_path(request, monkeypatch):
    scan = functools.partial(common.scan, two_pass=request.param == "two_pass")
    monkeypatch.setattr(common, "scan", lambda *args, two_pass: scan(*args))


@pytest.mark.parametrize(
    "actions, settings",
    [
        (CONTINUOUS, {}),
        (DISCRETE, {"tau": 0.5, "lattice": 16, "sparse_scale": 0.3, "inverse_scale": 2.0}),
        (CONTINUOUS, {"lattice": 4, "mask_as_channel": True}),
        (DISCRETE, {"lattice": 16, "mask_as_channel": True, "initial_logit": 0}),
        (CONTINUOUS, {"inverse_dynamics": False}),
        (CONTINUOUS, {"stochastic_attention": False}),
        (CONTINUOUS, {"attended_reconstruction": False}),
    ],
)
def test_losses_and_gradients_equal_the_equations(actions, settings, scan_code_path, float64):
    agent = make_tiny_agent(tasksense, actions, **settings)
    batch = make_random_batch(agent)
    torch.manual_seed(2)
    expected = compute_reference_losses(
        agent, batch, common.uniform(batch, 32), common.uniform(batch, agent.args.lattice**2)
    )
    torch.manual_seed(2)
    actual = {name: term.mean() for name, term in agent.world_loss(batch)[1].items()}
    assert actual.keys() == expected.keys()
    assert max(compute_relative_error(actual[name], expected[name]) for name in expected) < 1e-9
    scales = {"sparse": settings.get("sparse_scale", 0.1), "inverse": settings.get("inverse_scale", 1), "rep": 0.1}
    expected = compute_gradients(agent, sum(scales.get(name, 1) * term for name, term in expected.items()))  # Eq. 8
    actual = compute_gradients(agent, sum(agent.scales[name] * term for name, term in actual.items()))
    assert max(compute_relative_error(actual[name], expected[name]) for name in expected) < 1e-9


@pytest.mark.parametrize(
    "term, expected_modules", [("sparse", {"attention"}), ("inverse", {"attention", "encoder", "inverse"})]
)
def test_no_gradient_passes_through_the_previous_state(term, expected_modules, scan_code_path):
    agent = make_tiny_agent(tasksense)
    grads = compute_gradients(agent, agent.world_loss(make_random_batch(agent))[1][term].mean())
    assert get_modules_with_gradient(grads) == expected_modules


def test_no_gradient_reaches_the_mask_through_the_decoder_or_the_previous_features():
    agent = make_tiny_agent(tasksense)
    batch = make_random_batch(agent)
    shapes = (agent.size.state, 128, agent.size.embed, 64, 64)
    states, posterior, embed, theta, mask = (torch.rand(2, 6, width, requires_grad=True) for width in shapes)
    losses = agent.terms(batch, states, posterior, embed, theta, mask)[0]
    (losses["image"].sum() + losses["inverse"]).backward()
    assert mask.grad is None
    assert states.grad.any()
    second_of_a_pair = ~batch.is_first & (torch.arange(6) > 0)
    assert torch.equal(embed.grad.any(-1), second_of_a_pair)


def test_attention_does_not_depend_on_the_frame_it_masks():
    agent, thetas = make_tiny_agent(tasksense, initial_logit=0), []
    batch = make_random_batch(agent)
    for image in (batch.image, torch.cat([batch.image[:, :1], batch.image[:, 1:] // 4], 1)):
        torch.manual_seed(0)
        thetas.append(agent.world_loss(dataclasses.replace(batch, image=image))[2]["charts/attention"])
    assert torch.equal(thetas[0][:, :2], thetas[1][:, :2])
    assert not torch.equal(thetas[0][:, 2], thetas[1][:, 2])


@pytest.mark.parametrize("learning_rate, attention_learning_rate", [(1e-3, 4e-5), (1e-5, 1e-5)])
def test_attention_rate_caps_the_learning_rate_of_the_attention_only(learning_rate, attention_learning_rate):
    optimizer = (learner := make_learner(tasksense, learning_rate=learning_rate)).optimizer
    optimizer.warmup = 1
    learner.update()  # at a learning rate of 0
    before = {name: x.clone() for name, x in optimizer.weights.items()}
    learner.update()
    for name, expected in {"attention.0.weight": attention_learning_rate, "inverse.0.weight": learning_rate}.items():
        max_change = (optimizer.weights[name] - before[name]).abs().max()
        # LaProp's second step is at most (0.09 + 0.1 * 2**0.5) / 0.19 times the learning rate.
        assert 1 <= max_change / expected < 1.23


def test_theta_starts_near_1_for_every_cell_and_state():
    agent = tasksense.Agent(tasksense.Args(size="1m"), CONTINUOUS)
    theta = agent.logits(make_random_states(agent.size, 5), torch.zeros(5, dtype=torch.bool)).sigmoid()
    assert 0.98 < theta.min() == theta.max()


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", (False, 0.1, 1)),
        ("--focus", (True, 200, 1000)),
        ("--preset laptop", (True, 200, 1000)),
        ("--preset laptop --no-focus", (False, 0.1, 1)),
        ("--preset laptop --env-id cartpole_balance", (False, 0.1, 1)),
        ("--preset laptop --env-id cartpole_balance --focus", (True, 200, 1000)),
        ("--preset laptop --inverse-scale 1", (True, 200, 1)),
    ],
)
def test_table_1_is_the_default_and_focus_sets_its_own_loss_scales(flags, expected):
    args = common.parse(tasksense.Args, flags.split())
    assert (args.focus, args.sparse_scale, args.inverse_scale) == expected
    assert args.attention_rate == (1e-4 if args.focus else 4e-5)


@pytest.mark.parametrize(
    "fraction_of_baseline, kl, theta_target",
    [(0.89, 3.1, 0.02), (0.91, 3.1, None), (0.89, 2.9, 0.98), (0.91, 2.9, 0.98), (None, 2.9, 0.02)],
)
def test_focus_lowers_theta_once_the_inverse_model_beats_the_baseline_and_raises_it_on_posterior_collapse(
    fraction_of_baseline, kl, theta_target
):
    agent = make_tiny_agent(tasksense, focus=True, inverse_dynamics=fraction_of_baseline is not None)
    batch = make_random_batch(agent)
    actions = batch.prev_action[:, 1:].clamp(-1, 1).flatten(0, 1)
    baseline_loss = (actions - actions.mean(0)).square().sum() / (len(actions) - 1)
    logits = torch.linspace(-40, 40, 64).expand(2, 6, 64).clone().requires_grad_()
    losses = {"inverse": fraction_of_baseline * baseline_loss} if fraction_of_baseline else {}
    agent.focused_sparsity(batch, logits, losses | {"dyn": torch.full((2, 6), kl)}).sum().backward()
    assert torch.allclose(
        64 * logits.grad, logits.sigmoid() - theta_target if theta_target else torch.zeros(()), atol=1e-6
    )


def test_focus_changes_no_term_but_sparsity():
    terms = []
    for focus in (False, True):
        agent = make_tiny_agent(tasksense, focus=focus)
        terms.append(agent.world_loss(make_random_batch(agent))[1])
    assert [name for name, term in terms[0].items() if not torch.equal(term, terms[1][name])] == ["sparse"]


@pytest.mark.parametrize("offset", [-30, -4, 0, 4, 9, 30])
def test_the_displayed_attention_keeps_the_order_of_theta_and_never_exceeds_it(offset):
    logits = offset + 2 * torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    theta = logits.sigmoid().sort().values
    displayed = tasksense.enhance_contrast(theta)
    assert (displayed.diff() >= 0).all()
    assert ((displayed >= 0) & (displayed <= theta)).all()
    assert torch.equal(displayed[:, -1], theta[:, -1])


def test_the_displayed_attention_separates_the_cells_of_an_open_mask_unless_it_is_uniform():
    theta = torch.tensor([[5.0, 7.0, 9.0], [4.0, 4.0, 4.01]]).sigmoid()
    expected = torch.tensor([[0.0, 0.5, 1.0], [0.97, 0.97, 0.98]])
    assert torch.allclose(tasksense.enhance_contrast(theta), expected, atol=0.01)
