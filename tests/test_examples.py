"""The variants in examples/. DreamerPro is compared with a slow, literal transcription of its loss."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode

import common
import curious_replay
import dreamerpro
import drqv2
import mppi
import plan2explore
import proprio
import state_only
import transformer_core
import true_mask
from env_helpers import get_inner_env
from helpers import (
    NoHostData,
    compute_gradients,
    compute_relative_error,
    get_modules_with_gradient,
    get_step,
    make_learner,
    make_random_batch,
    make_tiny_agent,
    read_metrics,
    run_main,
    run_python,
)

SHORT_RUN_FLAGS = (
    "--preset debug --device cpu --env-id cartpole_swingup --action-repeat 50 --total-timesteps 3000 --batch-size 2"
)
SHORT_RUN_FLAGS += " --train-ratio 1 --log-every 3000 --eval-every 5000 --horizon 3 --batch-length 4"
LOSS_NAMES = {dreamerpro: "swav", plan2explore: "ensemble", proprio: "proprio", true_mask: "inverse"}
LOSS_NAMES |= {mppi: "image", curious_replay: "image", transformer_core: "image", state_only: "vector", drqv2: "critic"}


@pytest.mark.slow
@pytest.mark.parametrize("example", LOSS_NAMES)
def test_each_example_trains_compiles_without_graph_breaks_and_is_capturable(example, tmp_path, monkeypatch, capsys):
    flags = [*SHORT_RUN_FLAGS.split(), "--run-dir", tmp_path]
    if "make_env" in vars(example.Args):  # a worker process has to import the script
        result = run_python(example.__file__, *flags, "--workers", 1)
        assert result.returncode == 0, result.stderr
        output = result.stdout
    else:
        run_main(example, *flags, "--workers", 0)
        output = capsys.readouterr().out
    assert "No loss trains" not in output
    assert read_metrics(tmp_path)[-1][f"losses/{LOSS_NAMES[example]}"] > 0

    torch.compiler.reset()
    counters.clear()
    learners, graph_counts, update = [], [], common.Learner.update

    def recording_update(learner):
        update(learner)
        learners.append(learner)
        graph_counts.append(counters["stats"]["unique_graphs"])

    monkeypatch.setattr(common.Learner, "update", recording_update)
    with torch.compiler.set_stance(force_backend="eager"):
        run_main(example, "--run-dir", tmp_path, "--total-timesteps", 5000, "--compile", "--workers", 0)
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == graph_counts[0] >= (3 if example is drqv2 else 6)
    assert len(learners) > 1
    learners[0].compile = False
    agent, obs = learners[0].agent, get_step(learners[0].replay.sample()[0], 0)
    with FakeTensorMode(allow_non_fake_inputs=True), NoHostData():
        update(learners[0])
        common.Policy(agent, 2, evaluating=False).act(obs.fields())


def translate(frame, down, right):
    coordinates = torch.arange(64.0)
    grid = torch.stack(torch.meshgrid(coordinates + right, coordinates + down, indexing="xy"), -1) / 63 * 2 - 1
    translated = F.grid_sample(frame.permute(2, 0, 1)[None], grid[None], padding_mode="border", align_corners=True)
    return translated[0].permute(1, 2, 0)


def sinkhorn_knopp(scores):
    """As in SwAV (Caron et al., 2020), on (prototypes, samples)."""
    q = (scores / 0.05).exp()
    q = q / q.sum()
    prototypes, samples = q.shape
    for _ in range(3):
        q = q / q.sum(1, keepdim=True) / prototypes
        q = q / q.sum(0, keepdim=True) / samples
    return q * samples


def compute_reference_losses(agent, batch, offsets, noise):
    terms = {name: [] for name in ("norm", "rew", "con", "dyn", "rep")}
    c = agent.prototypes / agent.prototypes.norm(dim=1, keepdim=True)
    u, v, w = [], [], []  # for each view: the frames' and the states' distributions, and the targets
    for view in range(2):
        frame_probs, state_probs, target_scores = [], [], []
        for b in range(2):
            s = batch.start[b]
            for t in range(6):
                o, a = translate(batch.image[b, t] / 255, *offsets[view, b]), batch.prev_action[b, t]
                if batch.is_first[b, t]:
                    s, a = torch.zeros_like(s), torch.zeros_like(a)
                e, h = agent.encoder(o), agent.rssm.compute_deter(s[None], a[None])[0]
                posterior = agent.rssm.posterior_net(torch.cat([h, e]))
                s = agent.rssm.sample_state(h[None], posterior[None], noise[2 * view + b, t][None])[0]
                x, y = agent.frame_projector(e), agent.state_projector(s)
                target = agent.target_projector(agent.target_encoder(o))
                dyn, rep, _ = common.kl_losses(posterior, agent.rssm.prior_net(h), 1.0)
                terms["dyn"].append(dyn)
                terms["rep"].append(rep)
                terms["rew"].append(agent.reward.loss(agent.reward(s), batch.reward[b, t]))
                terms["con"].append(common.continue_loss(agent.cont(s), batch.is_terminal[b, t], 1 - 1 / 333))
                terms["norm"].append((x.norm() - 1) ** 2 + (y.norm() - 1) ** 2)
                if t > 0:
                    frame_probs.append((c @ x / x.norm() / 0.1).softmax(0))
                    state_probs.append((c @ y / y.norm() / 0.1).softmax(0))
                    target_scores.append(c @ target / target.norm())
        u.append(torch.stack(frame_probs, 1))
        v.append(torch.stack(state_probs, 1))
        w.append(sinkhorn_knopp(torch.stack(target_scores, 1).detach()))
    swav = -(w[0] * u[1].log() + w[1] * u[0].log()).sum(0).mean() / 2
    temporal = -(w[0] * v[0].log() + w[1] * v[1].log()).sum(0).mean() / 2
    return {name: torch.stack(values).mean() for name, values in terms.items()} | {"swav": swav, "temporal": temporal}


def test_dreamerpro_losses_and_gradients_equal_the_formulas(float64):
    agent = make_tiny_agent(dreamerpro, prototypes=11, frozen_updates=0)
    batch = make_random_batch(agent)
    torch.manual_seed(2)
    expected = compute_reference_losses(agent, batch, 6 * torch.rand(2, 2, 2) - 3, torch.rand(4, 6, 32))
    torch.manual_seed(2)
    actual = {name: term.mean() for name, term in agent.world_loss(batch)[1].items()}
    assert actual.keys() == expected.keys()
    assert max(compute_relative_error(actual[name], expected[name]) for name in expected) < 1e-9
    expected = compute_gradients(agent, sum((0.1 if name == "rep" else 1) * term for name, term in expected.items()))
    actual = compute_gradients(agent, agent.total_loss(actual))
    assert max(compute_relative_error(actual[name], expected[name]) for name in expected) < 1e-9


def test_dreamerpro_unfreezes_its_prototypes_and_soft_updates_its_targets():
    learner = make_learner(dreamerpro, prototypes=11, frozen_updates=2, amp=True)
    agent, weights, has_gradient = learner.agent, learner.optimizer.weights, []
    for _ in range(3):
        before = agent.target_projector.weight.clone()
        learner.update()
        has_gradient.append(bool(learner.optimizer.grads["prototypes"].any()))
        assert (
            compute_relative_error(agent.target_projector.weight, before.lerp(weights["frame_projector.weight"], 0.05))
            < 1e-6
        )
    assert has_gradient == [False, False, True]


def test_plan2explore_rewards_disagreement_and_its_ensemble_loss_trains_only_the_ensemble():
    agent = make_tiny_agent(plan2explore, members=2, disagreement_scale=3.0)
    batch = make_random_batch(agent)
    assert get_modules_with_gradient(compute_gradients(agent, agent.loss(batch)[1]["ensemble"].mean())) == {"ensemble"}
    for member, prediction in zip(agent.ensemble, (1.0, 5.0), strict=True):
        member[-1].weight.data.zero_()
        member[-1].bias.data.fill_(prediction)
    assert agent.imagined_reward(batch.start, batch.prev_action[:, 0], batch.start).tolist() == [3 * 8, 3 * 8]


def test_proprioception_equals_the_simulator_state_and_reaches_the_agent():
    args = proprio.Args(workers=0, render_quality="low", size="1m")
    with contextlib.closing(common.Envs(args)) as envs:
        envs.send(torch.ones(1, 6))
        obs, data = envs.receive(), get_inner_env(envs).physics.data
        assert compute_relative_error(obs.extras["proprio"][0], [*data.qpos[1:], *data.qvel]) < 1e-6
    agent = proprio.Agent(args, envs.actions, {"proprio": (17,)})
    embeds = [agent.encode_both(obs.image, factor * obs.extras["proprio"]) for factor in (1, 2)]
    assert not torch.equal(*embeds)
    agent.proprio_decoder[-1].weight.data.zero_()
    assert agent.proprio_loss(torch.zeros(640), torch.full((17,), 1 - torch.e**2)).item() == pytest.approx(17 * 2**2)


def test_the_true_mask_selects_the_cells_that_change_when_the_agent_is_hidden():
    with contextlib.closing(common.Envs(true_mask.Args(workers=0, render_quality="low", lattice=16))) as envs:
        obs = envs.receive()
        model = get_inner_env(envs).physics.model
        model.geom_group[model.geom_bodyid > 0] = 5  # a group that is not rendered
        changed = (obs.image[0] != torch.from_numpy(get_inner_env(envs).frame().copy())).any(-1)
    assert torch.equal(obs.extras["mask"].view(16, 16), changed.view(16, 4, 16, 4).any(3).any(1))
    assert 5 < obs.extras["mask"].sum() < 60
