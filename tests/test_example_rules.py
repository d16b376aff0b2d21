"""The planner, replay, core and model-free examples, each against a slow, literal transcription of its rule."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import common
import curious_replay
import drqv2
import mppi
import state_only
import transformer_core
from helpers import (
    CONTINUOUS,
    compute_gradients,
    compute_relative_error,
    get_modules_with_gradient,
    get_step,
    make_random_batch,
    make_random_states,
    make_tiny_agent,
    make_tiny_args,
    make_toy_flags,
    read_metrics,
    run_python,
)
from three_dreamers.files import load_tensors
from three_dreamers.training.memory_limits import get_replay_bytes


def plan_reference(agent, state, previous_plan, noises):
    """One environment and one sample at a time. Return the final mean and standard deviation."""
    mean, std = torch.cat([previous_plan[1:], torch.zeros(1, 3)]), torch.full((3, 3), 2.0)
    for iteration_noise in noises:
        scored = []
        for noise in iteration_noise:
            plan, s, total, discount = (mean + std * noise).clamp(-1, 1), state[None], 0, 1
            for action in plan:
                s = agent.rssm.imagine(s, action[None])
                total += discount * agent.reward.mean(agent.reward(s)).item()
                discount *= agent.cont(s).sigmoid().item()
            scored.append((total + discount * agent.critic.mean(agent.critic(s)).item(), plan))
        elites = sorted(scored, key=lambda pair: -pair[0])[:3]
        weights = [math.exp(5 * (total - elites[0][0])) for total, _ in elites]
        mean = sum(w * plan for w, (_, plan) in zip(weights, elites, strict=True)) / sum(weights)
        variance = sum(w * (plan - mean) ** 2 for w, (_, plan) in zip(weights, elites, strict=True)) / sum(weights)
        std = variance.sqrt().clamp(0.05, 2)
    return mean, std


@pytest.mark.parametrize("evaluating", [False, True])
@torch.no_grad()
def test_mppi_equals_its_rule(evaluating, float64, monkeypatch):
    monkeypatch.setattr(common, "sample_onehot", lambda probs, noise=None: probs)  # a deterministic model
    agent = make_tiny_agent(mppi, plan_samples=7, plan_elites=3, plan_temperature=5, plan_iterations=2)
    state, memory = torch.randn(2, agent.size.state), torch.randn(2, 9)
    torch.manual_seed(3)
    noises = torch.stack([torch.randn(7, 2, 3, 3) for _ in range(6 if evaluating else 2)])
    exploration_noise = torch.randn(2, 3)
    remaining = iter([*noises, exploration_noise])
    monkeypatch.setattr(common, "sample_normal", lambda mean, std: mean + std * next(remaining))
    action, next_memory = agent.select_action(state, memory, evaluating)
    for env in range(2):
        mean, std = plan_reference(agent, state[env], memory[env].view(3, 3), noises[:, :, env])
        assert compute_relative_error(next_memory[env], mean.flatten()) < 1e-9
        expected = mean[0] if evaluating else mean[0] + std[0] * exploration_noise[env]
        assert compute_relative_error(action[env], expected) < 1e-9


def test_curious_replay_samples_by_its_priority_rule_after_wrapping_around():
    agent = make_tiny_agent(curious_replay, buffer_size=24, batch_length=3, visit_scale=20, rep_scale=0.5)
    steps, state = make_random_batch(agent, length=30), make_random_states(agent.size, 2)
    replay = agent.replay_class(agent.args, agent.rssm, get_step(steps, 0), state, "cpu")
    visits, last_loss = {}, {}  # by (row, env)
    for row in range(30):
        replay.add(get_step(steps, row), state)
        for _ in range(2 if row >= 3 else 0):
            first_rows, envs = replay.choose()
            rows = first_rows[:, None] + torch.arange(1, 4)
            losses = {name: 9 * torch.rand(2, 3) for name in ("image", "rew", "con", "dyn", "rep")}
            replay.update_priorities(rows % 12 * 2 + envs[:, None], losses)
            batch_losses = {}
            for b, t in itertools.product(range(2), range(3)):
                step = int(rows[b, t]), int(envs[b])
                visits[step] = visits.get(step, 0) + 1
                loss = sum((0.5 if name == "rep" else 1) * float(term[b, t]) for name, term in losses.items())
                batch_losses[step] = max(loss, batch_losses.get(step, 0))
            last_loss |= batch_losses

    def compute_priority(step):
        return 20 * 0.7 ** visits[step] + (abs(last_loss[step]) + 0.01) ** 0.7 if step in visits else 1e5

    candidates = list(itertools.product(range(21, 30), range(2)))  # rows 18 to 29 are stored
    expected = torch.tensor([compute_priority(step) for step in candidates])
    actual = torch.stack([replay.compute_priorities()[row % 12, env] for row, env in candidates])
    assert compute_relative_error(actual, expected) < 1e-6
    replay.batch_size = 100_000
    first_rows, envs = replay.choose()
    frequencies = torch.bincount((first_rows + 3 - 21) * 2 + envs, minlength=18) / 100_000
    assert (frequencies - expected / expected.sum()).abs().max() < 0.005

    replay.add(get_step(steps, 0), state)
    assert replay.compute_priorities()[30 % 12].tolist() == [1e5, 1e5]


def test_curious_replays_priorities_survive_a_resume(tmp_path):
    args = common.parse(curious_replay.Args, make_toy_flags(tmp_path, "--train-ratio", 4))
    with common.Run(args, curious_replay.Agent) as run:
        for _ in range(12):
            run.envs.send(run.act(obs := run.observe()))
            run.replay.add(obs, run.policy.state)
            for _ in range(run.updates_due()):
                run.update()
    priorities = run.replay.compute_priorities()[:12]
    assert len(priorities.unique()) > 2
    args.total_timesteps = 1000
    with common.Run(args, curious_replay.Agent) as run:
        assert torch.equal(run.replay.compute_priorities()[:12], priorities)


def test_the_transformer_core_equals_attention_over_a_list_of_the_episodes_last_tokens(float64):
    agent = make_tiny_agent(transformer_core, context_length=3)
    core, batch = agent.rssm, make_random_batch(agent, length=9)
    embed, noise = torch.randn(2, 9, agent.size.embed), torch.rand(2, 9, 32)
    start = core.unpack_state({"features": batch.start.double()})
    states, _ = common.scan(agent, core.observe, start, embed, batch.prev_action, batch.is_first, noise)

    expected = []
    for b in range(2):
        z, history = batch.start[b, 32:].double(), []
        for t in range(9):
            action = batch.prev_action[b, t].clamp(-1, 1)
            if batch.is_first[b, t]:
                z, action, history = torch.zeros_like(z), torch.zeros_like(action), []
            token = core.token(torch.cat([z, action]))
            history.append(core.qkv(token).view(3, 4, -1))
            outputs = []
            for head in range(4):
                visible = list(enumerate(reversed(history[-3:])))
                scores = [history[-1][0, head] @ x[1, head] / 3**0.5 + core.distance_bias[head, d] for d, x in visible]
                weights = torch.stack(scores).softmax(0)
                outputs.append(sum(weights[distance] * x[2, head] for distance, x in visible))
            h = core.feedforward(torch.cat([token, *outputs]))
            logits = core.posterior_net(torch.cat([h, embed[b, t]]))
            expected.append(core.sample_state(h[None], logits[None], noise[b, t][None])[0])
            z = expected[-1][32:]
    actual, expected = core.get_features(states).flatten(0, 1), torch.stack(expected)
    assert compute_relative_error(actual, expected) < 1e-9
    actual, expected = (compute_gradients(agent, features.sin().sum()) for features in (actual, expected))
    assert max(compute_relative_error(actual[name], expected[name]) for name in expected) < 1e-9


def test_the_transformers_context_enlarges_neither_the_actor_nor_replay():
    args = transformer_core.Args()
    with torch.device("meta"):
        agent = transformer_core.Agent(args, common.Actions(6, False))
        flag, image = torch.zeros(16, dtype=torch.bool), torch.zeros(16, 64, 64, 3, dtype=torch.uint8)
        obs = common.Obs(image, torch.zeros(16), torch.zeros(16, 6), flag, flag, flag)
        replay = common.Replay(args, agent.rssm, obs, torch.zeros(16, agent.size.state), "meta")
    assert agent.size.state > 30_000
    assert sum(param.numel() for param in agent.actor.parameters()) == 791_052  # DreamerV3's
    assert get_replay_bytes(replay) < 4.5e9


def test_state_only_losses_equal_the_formulas(float64):
    torch.manual_seed(0)
    agent = state_only.Agent(make_tiny_args(state_only), CONTINUOUS, {"vector": (5,)})
    batch = make_random_batch(agent)
    batch.extras["vector"] = 10 * torch.randn(2, 6, 5)
    torch.manual_seed(2)
    noise = common.uniform(batch, 32)
    torch.manual_seed(2)
    _, losses, _ = agent.world_loss(batch)
    for b in range(2):
        s = batch.start[b, None]
        for t in range(6):
            x = batch.extras["vector"][b, t]
            target = torch.sign(x) * torch.log(x.abs() + 1)
            inputs = (field[b, t, None] for field in (batch.prev_action, batch.is_first, noise))
            s, _ = agent.rssm.observe(s, agent.encoder(target[None]), *inputs)
            assert compute_relative_error(losses["vector"][b, t], (agent.decoder(s) - target).square().sum()) < 1e-9


@pytest.mark.slow
def test_state_only_trains_without_a_renderer_and_stores_no_images(tmp_path):
    flags = make_toy_flags(tmp_path, "--env-id", "walker_walk", "--action-repeat", 50, "--total-timesteps", 1500)
    flags += ["--eval-every", 1500, "--save-every", 1500, "--eval-episodes", 1]
    result = run_python(state_only.__file__, *flags, __EGL_VENDOR_LIBRARY_FILENAMES="none.json")
    assert result.returncode == 0, result.stderr
    assert "renderer    none" in result.stdout
    assert {"eval/return", "losses/vector"} <= read_metrics(tmp_path)[-1].keys()
    frames = load_tensors(next(tmp_path.glob("replay/frames*")))
    assert frames["image"].numel() == 0
    assert frames["extras/vector"].shape[-1] == 24
    assert not list(tmp_path.rglob("*.png"))


def encode_reference(agent, batch, b, t, offset):
    """Stack the three frames up to step t, repeating an episode's first; pad by 4 pixels, crop, and encode."""
    first = max([0, *(i for i in range(t + 1) if batch.is_first[b, i])])
    stack = torch.cat([batch.image[b, max(i, first)].permute(2, 0, 1) for i in (t - 2, t - 1, t)]) / 255 - 0.5
    top, left = (4 + offset).tolist()
    return agent.encoder(F.pad(stack, (4,) * 4, "replicate")[None, :, top : top + 32, left : left + 32])


def test_drqv2_losses_and_gradients_equal_the_formulas(float64):
    torch.manual_seed(0)
    args = make_tiny_args(drqv2, image_size=32, units=8, noise_updates=10, discount=0.9)
    agent = drqv2.Agent(args, CONTINUOUS)
    agent.update_count.fill_(5)  # std 0.55
    agent.target_critic.heads[0][-1].bias.data += 0.1
    count = 4
    is_first, is_terminal = torch.zeros(2, count, 6, dtype=torch.bool)
    is_first[1, 1] = is_first[2, 4] = is_terminal[3, 5] = True
    image = torch.randint(256, (count, 6, 32, 32, 3), dtype=torch.uint8)
    step_fields = image, torch.randn(count, 6), torch.rand(count, 6, 3), is_first, is_terminal, is_terminal
    batch = common.Batch(*step_fields, start=torch.zeros(count, agent.size.state))
    torch.manual_seed(1)
    offsets, next_offsets = (torch.randint(-4, 5, (2, count, 1))[..., 0].T for _ in range(2))
    target_noise, actor_noise = ((0.55 * torch.randn(count, 3)).clamp(-0.3, 0.3) for _ in range(2))
    torch.manual_seed(1)
    _, losses, _ = agent.loss(batch)

    expected = {"critic": 0, "actor": 0}
    for b in range(count):
        h = encode_reference(agent, batch, b, 2, offsets[b])
        action = agent.actor(h.detach()) + actor_noise[b]
        expected["actor"] -= agent.critic(h.detach(), action - action.detach() + action.detach().clamp(-1, 1)).min()
        if b == 2:  # its three steps cross a reset
            continue
        with torch.no_grad():
            next_h = encode_reference(agent, batch, b, 5, next_offsets[b])
            next_q = agent.target_critic(next_h, (agent.actor(next_h) + target_noise[b]).clamp(-1, 1)).min()
            y = sum(0.9**i * batch.reward[b, 3 + i] for i in range(3)) + 0.9**3 * next_q * (b != 3)
        expected["critic"] += sum((q - y) ** 2 for q in agent.critic(h, batch.prev_action[b, 3, None])[:, 0])
    for name, trained in {"critic": {"critic", "encoder"}, "actor": {"actor"}}.items():
        assert compute_relative_error(losses[name].sum(), expected[name]) < 1e-9
        actual_grads, expected_grads = (compute_gradients(agent, x) for x in (losses[name].sum(), expected[name]))
        assert get_modules_with_gradient(actual_grads) == trained
        names = [key for key in expected_grads if key.split(".")[0] in trained]
        assert max(compute_relative_error(actual_grads[key], expected_grads[key]) for key in names) < 1e-9
