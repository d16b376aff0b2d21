"""What a fork changes on its agent or its replay holds everywhere, or the run stops and names it."""

import collections
import copy
import dataclasses
import functools
import json
import logging
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import common
import dreamerv3
import tasksense
from helpers import (
    CONTINUOUS,
    compute_gradients,
    compute_relative_error,
    get_step,
    make_fork,
    make_learner,
    make_random_batch,
    make_tiny_agent,
    make_toy_flags,
    patch_constructor,
    read_metrics,
    run_main,
)
from three_dreamers.console import UserError
from three_dreamers.files import load_tensors
from three_dreamers.parameters import move_to_device

ACTION_REWARD_FLAGS = "--env-id", "gym/toy_envs:ActionReward-v0", "--train-ratio", 1


def train(agent_class, run_dir, *flags, replay_class=None, args_class=dreamerv3.Args):
    script = types.SimpleNamespace(__file__="fork.py", main=lambda: common.train(args_class, agent_class, replay_class))
    run_main(script, *make_toy_flags(run_dir, "--total-timesteps", 80, *flags))


def open_run(run_dir, *flags, agent_class=dreamerv3.Agent, replay_class=None):
    args = common.parse(dreamerv3.Args, make_toy_flags(run_dir, "--train-ratio", 4, *flags))
    return common.Run(args, agent_class, replay_class)


def run_updates(run, count):
    target = run.progress.updates + count
    while run.progress.updates < target:
        obs = run.observe()
        run.envs.send(run.act(obs))
        run.replay.add(obs, run.policy.state)
        for _ in range(run.updates_due()):
            run.update()


def clone_parameters(module):
    return [param.detach().clone() for param in module.parameters()]


def count_changed(before, module):
    return sum(not torch.equal(old, new) for old, new in zip(before, module.parameters(), strict=True))


def read_last(run_dir, tag):
    return [row[tag] for row in read_metrics(run_dir) if tag in row][-1]


def scale_in_place(agent):
    for param in agent.actor.parameters():
        param.data.mul_(0.5)


def assign_data(agent):
    for param in agent.actor.parameters():
        param.data = 0.5 * param.data


def assign_parameter(agent):
    agent.actor.body[0].weight = nn.Parameter(0.5 * agent.actor.body[0].weight.detach())


def replace_module(agent):
    agent.actor = common.NormalActor(agent.size, agent.actions)


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("edit", [scale_in_place, assign_data, assign_parameter, replace_module])
def test_a_parameter_edit_between_updates_persists_and_is_trained(edit, amp):
    learner = make_learner(dreamerv3, amp=amp, learning_rate=0.01)
    learner.update()
    edit(learner.agent)
    edited = clone_parameters(learner.agent.actor)
    for _ in range(2):
        learner.update()
    assert count_changed(edited, learner.agent.actor) == len(edited)
    assert {param.dtype for param in learner.agent.parameters()} == {torch.float32}
    assert compute_relative_error(learner.agent.actor.body[0].weight, edited[0]) < 1e-2


def test_a_replaced_module_is_saved_and_evaluated(tmp_path):
    with open_run(tmp_path, *ACTION_REWARD_FLAGS, "--eval-every", 20) as run:
        run_updates(run, 2)
        replace_module(run.agent)
        run.agent.actor.mean.bias.data.fill_(20)
        run.agent.actor.std.bias.data.fill_(-20)
        run_updates(run, 2)
        run.evaluate()
        run.evaluators["eval"].finish()
    assert min(run.evaluators["eval"].returns) > 8
    torch.testing.assert_close(load_tensors(tmp_path / "checkpoint.pt")["weights"], run.agent.state_dict())


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda agent: setattr(agent, "head", common.Linear(2, 2)), "agent.head.weight changed from unset"),
        (lambda agent: setattr(agent, "cont", common.Linear(2, 2)), r"agent.cont\S* changed"),
    ],
)
def test_a_change_that_no_resume_could_load_is_an_error_and_keeps_the_checkpoint(change, message, tmp_path):
    with pytest.raises(UserError, match=message), open_run(tmp_path) as run:
        run_updates(run, 1)
        run.save()
        change(run.agent)
        run_updates(run, 1)
    assert common.load(tmp_path, dreamerv3.Agent)[0].update_count == 1


def test_adjusted_rates_scales_and_frozen_modules_apply_and_survive_a_resume(tmp_path):
    def assert_adjusted(run):
        frozen = nn.ModuleList([run.agent.actor, run.agent.encoder])
        before, critic_before = clone_parameters(frozen), clone_parameters(run.agent.critic)
        run.learner.metrics.pop_means()
        run_updates(run, 3)
        assert count_changed(before, frozen) == 0
        assert count_changed(critic_before, run.agent.critic) > 0
        assert run.learner.optimizer.rates.max() == 0.5
        means = run.learner.metrics.pop_means()
        expected = sum(scale * means[f"losses/{name}"] for name, scale in run.agent.scales.items() if name != "image")
        assert means["losses/total"] == pytest.approx(expected + 0.25 * means["losses/image"], rel=1e-5)

    with open_run(tmp_path) as run:
        run_updates(run, 2)
        run.agent.rates["actor"] = 0
        run.agent.scales["image"] = 0.25
        run.args.learning_rate = 0.5
        run.agent.encoder.requires_grad_(False)
        assert_adjusted(run)
    with open_run(tmp_path) as run:
        assert_adjusted(run)
    assert common.load(tmp_path, dreamerv3.Agent)[0].scales["image"] == 0.25


def test_a_module_that_was_frozen_in_an_earlier_start_trains_after_a_resume(tmp_path):
    frozen = patch_constructor(dreamerv3, lambda agent: agent.encoder.requires_grad_(False))
    with open_run(tmp_path, "--learning-rate", 0.01, agent_class=frozen.Agent) as run:
        run_updates(run, 3)
    with open_run(tmp_path) as run:
        before = clone_parameters(run.agent.encoder)
        run_updates(run, 2)
    assert count_changed(before, run.agent.encoder) == len(before)


def test_an_unfrozen_parameter_takes_steps_no_larger_than_the_learning_rate():
    model = nn.ParameterDict({"early": torch.ones(3), "late": torch.ones(3)})
    model["late"].requires_grad_(False)
    optimizer = common.LaProp(model, 1e-3)
    optimizer.count.fill_(10_000)
    model["late"].requires_grad_(True)
    optimizer.bind_parameters()
    for _ in range(30):
        optimizer.compute_gradients(0.1 * (model["early"] + model["late"]).sum())
        optimizer.step()
        assert 0 < optimizer.deltas["late"].max() <= 1e-3


def test_edits_to_stored_images_and_to_a_non_persistent_buffer_survive_a_resume(tmp_path):
    with open_run(tmp_path) as run:
        run_updates(run, 1)
        run.save()
        run.replay.data["image"].numpy()[0] = 7
        run.agent.critic.bins.mul_(2)
        run_updates(run, 1)
    expected_bins = run.agent.critic.bins
    with open_run(tmp_path) as run:
        assert run.replay.data["image"][0].eq(7).all()
        assert torch.equal(run.agent.critic.bins, expected_bins)


@pytest.mark.parametrize("two_pass", [False, True])
def test_scan_trains_a_learned_initial_state_and_allows_two_backward_passes(two_pass):
    layer, initial = common.Linear(12, 12), torch.ones(2, 12, requires_grad=True)
    inputs = torch.ones(2, 3, 12)
    for start in (initial, initial.detach()):
        (states,) = common.scan(layer, lambda state, x: (layer(state) + x,), start, inputs, two_pass=two_pass)
        states.sum().backward(retain_graph=True)
        states.sum().backward()
    assert initial.grad.any()


def test_schedules_get_the_update_count_and_cause_no_recompilation():
    def add_schedules(agent):
        agent.scales = dict.fromkeys(agent.scales, 0.0) | {"image": lambda update: min(update, 2)}
        agent.rates[""] = lambda update: 0.5**update

    torch.compiler.reset()
    counters.clear()
    learner = make_learner(patch_constructor(dreamerv3, add_schedules), compile=True)
    graph_counts = set()
    with torch.compiler.set_stance(force_backend="eager"):
        for update in range(4):
            learner.update()
            means = learner.metrics.pop_means()
            assert means["losses/total"] == pytest.approx(min(update, 2) * means["losses/image"])
            assert learner.optimizer.rates.unique().tolist() == [0.5**update]
            assert learner.agent.update_count == update + 1
            graph_counts.add(counters["stats"]["unique_graphs"])
    assert len(graph_counts) == 1
    assert graph_counts.pop() >= 6


def test_a_buffer_as_a_loss_scale_stays_that_buffer_on_another_device():
    agent = make_tiny_agent(dreamerv3)
    agent.register_buffer("image_scale", torch.ones(()))
    agent.scales["image"] = agent.image_scale
    move_to_device(agent, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    agent.image_scale.fill_(3)
    assert agent.total_loss({"image": torch.tensor(2.0, device=agent.device)}) == 6
    assert agent.scales["image"] is agent.image_scale


@pytest.mark.parametrize(
    "initial, change, path",
    [
        (-1.0, lambda agent: setattr(agent, "value", 0.5), "agent.value changed from -1.0 to 0.5"),
        (None, lambda agent: setattr(agent, "other", 1), "agent.other"),
        ([0], lambda agent: agent.value.append(1), r"agent.value\[1\]"),
        ({"a": 0}, lambda agent: agent.value.update(a=1), r"agent.value\['a'\]"),
        (collections.deque(), lambda agent: agent.value.append(1), "agent.value"),
        (np.zeros(2), lambda agent: agent.value.fill(1), "agent.value"),
        (np.random.default_rng(0), lambda agent: agent.value.random(), "agent.value"),
        (random.Random(0), lambda agent: agent.value.random(), "agent.value"),
        ([torch.zeros(())], lambda agent: agent.value[0].add_(1), r"agent.value\[0\]"),
        ([torch.zeros(())], lambda agent: agent.value.__setitem__(0, agent.value[0] + 1), r"agent.value\[0\]"),
        (functools.partial(min, 1), lambda agent: setattr(agent, "value", functools.partial(min, 2)), "agent.value"),
        (types.SimpleNamespace(t=0), lambda agent: setattr(agent.value, "t", 1), "agent.value.t"),
        (nn.Dropout(0.5), lambda agent: setattr(agent.value, "p", 0.1), "agent.value.p"),
        (None, lambda agent: setattr(agent.args, "entropy_scale", 1.0), "agent.args.entropy_scale"),
        (None, lambda agent: setattr(type(agent), "offset", 1), r"type\(agent\)\['offset'\]"),
        (None, lambda agent: agent.cont[0].bias.register_hook(torch.neg), "hooks on agent.cont.0.bias"),
        (None, lambda agent: setattr(agent.cont[0], "bias", agent.reward.mlp[0].bias), "distinct parameters"),
        (None, lambda agent: agent.scales.update(imgae=0), r'scales\["imgae"\] was added'),
        (None, lambda agent: agent.actor_loss_trains.add("rssm"), "agent.actor_loss_trains"),
        (None, lambda agent: agent.scales.update(image=lambda update: 1), r"agent.scales\['image'\]"),
    ],
)
def test_a_python_value_that_changes_is_an_error_that_names_it(initial, change, path):
    script = patch_constructor(dreamerv3, lambda agent: setattr(agent, "value", copy.deepcopy(initial)))
    learner = make_learner(script)
    learner.rebind()
    change(learner.agent)
    with pytest.raises(UserError, match=path):
        learner.update()


@pytest.mark.parametrize(
    "make_value, message",
    [
        (lambda agent: [nn.Linear(2, 2)], r"agent.value\[0\]\['weight'\] requires gradients"),
        (lambda agent: torch.zeros(1, requires_grad=True), "agent.value requires gradients"),
        (lambda agent: lambda x: agent.cont(x), "agent.value.agent is a module that a function refers to"),
    ],
)
def test_an_attribute_that_training_or_evaluation_would_miss_is_an_error(make_value, message):
    with pytest.raises(UserError, match=message):
        make_learner(patch_constructor(dreamerv3, lambda agent: setattr(agent, "value", make_value(agent))))


class StandardIdiomsAgent(dreamerv3.Agent):
    def __init__(self, args, actions):
        super().__init__(args, actions)
        self.logger = logging.getLogger("fork")
        self.distribution = torch.distributions.Categorical(logits=torch.zeros(2))
        self.critic.mlp[0] = self.actor.logits[0]
        self.head = nn.Sequential(
            nn.utils.spectral_norm(nn.Linear(640, 4)),
            nn.utils.weight_norm(nn.Linear(4, 4)),
            nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        )
        self.scales["head"] = np.float32(1)

    @functools.cached_property
    def offset(self):
        return 0.5

    def terms(self, batch, features, posterior):
        self.logger.debug("called")
        losses, metrics = super().terms(batch, features, posterior)
        return losses | {"head": (self.head(features) - self.offset).square() * self.distribution.probs[0]}, metrics


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("amp_flag", ["--amp", "--no-amp"])
def test_standard_idioms_train_resume_and_load(amp_flag, tmp_path, monkeypatch):
    monkeypatch.setattr("three_dreamers.hardware.has_fast_bfloat16", lambda device: True)
    for _ in range(2):
        with open_run(tmp_path, amp_flag, "--learning-rate", 0.01, agent_class=StandardIdiomsAgent) as run:
            before = clone_parameters(run.agent.head)
            run_updates(run, 2)
            run.agent.scales["head"] = np.float32(2)
    assert count_changed(before, run.agent.head) == len(before)
    assert common.load(tmp_path, StandardIdiomsAgent, dreamerv3.Args)[0].update_count == 4


def test_a_layer_that_the_actor_and_the_critic_share_is_trained_by_both_losses():
    agent = make_tiny_agent(dreamerv3)
    agent.critic.mlp[0] = agent.actor.body[0]
    for name in ("policy", "value"):
        loss = agent.loss(make_random_batch(agent))[1][name].mean()
        assert compute_gradients(agent, loss)["actor.body.0.weight"].any()


@pytest.mark.parametrize("script", [dreamerv3, tasksense])
def test_a_gradient_penalty_through_scan_is_an_error(script):
    def world_loss(self, batch):
        states, losses, metrics = script.Agent.world_loss(self, batch)
        torch.autograd.grad(states.sum(), self.rssm.gates.weight, create_graph=True)
        return states, losses, metrics

    with pytest.raises(UserError, match="scan has no second derivative"):
        make_learner(make_fork(script, world_loss=world_loss)).update()


class AnnealedAgent(dreamerv3.Agent):
    """Its action is -1 at first, and +1 after five updates."""

    def __init__(self, args, actions):
        super().__init__(args, actions)
        self.offset = torch.tensor(-1.0)

    def after_update(self, weights):
        super().after_update(weights)
        self.offset = (self.offset + 0.4).clamp(max=1)

    def sample_action(self, features):
        return 0 * super().sample_action(features) + self.offset


def test_an_annealed_tensor_is_the_same_in_acting_evaluation_and_after_loading(tmp_path):
    train(AnnealedAgent, tmp_path, *ACTION_REWARD_FLAGS)
    assert read_last(tmp_path, "charts/episodic_return") == read_last(tmp_path, "eval/return") == 10
    assert common.load(tmp_path, AnnealedAgent, dreamerv3.Args)[0].offset == 1


def test_a_loss_that_modifies_a_parameter_or_a_scale_is_an_error():
    for modify, message in [
        (lambda agent: agent.rssm.gates.weight.data.clamp_(-9, 9), "modifies the parameter rssm.gates.weight"),
        (lambda agent: agent.scales.update(image=0.5), "self.scales changed .* inside the loss"),
    ]:

        def world_loss(self, batch, modify=modify):
            modify(self)
            return dreamerv3.Agent.world_loss(self, batch)

        with pytest.raises(UserError, match=message):
            make_learner(make_fork(dreamerv3, world_loss=world_loss)).update()


class DropoutAgent(dreamerv3.Agent):
    def __init__(self, args, actions):
        super().__init__(args, actions)
        self.dropout = nn.Dropout(0.5)
        self.encoder.eval()

    def sample_action(self, features):
        return self.dropout(0 * super().sample_action(features) + 1)

    def after_update(self, weights):
        assert self.dropout.training
        assert not self.encoder.training


def test_acting_evaluation_and_load_are_in_eval_mode_and_learning_is_not(tmp_path):
    train(DropoutAgent, tmp_path, *ACTION_REWARD_FLAGS)
    assert read_last(tmp_path, "charts/episodic_return") == read_last(tmp_path, "eval/return") == 10
    assert not any(module.training for module in common.load(tmp_path, DropoutAgent, dreamerv3.Args)[0].modules())


class Centering(nn.Module):
    def __init__(self, forward_too):
        super().__init__()
        self.forward_too = forward_too

    def forward(self, x):
        mean = x.mean(0)
        return x - (mean if self.forward_too else mean - mean.detach())


@pytest.mark.parametrize("script", [dreamerv3, tasksense])  # on a CPU, the first uses two passes and the second one
@pytest.mark.parametrize(
    "make_layer, message",
    [
        (lambda: nn.BatchNorm1d(128), "modifies the buffer"),
        (lambda: nn.BatchNorm1d(128, track_running_stats=False), "outputs that depend on the batch"),
        (lambda: Centering(forward_too=True), "outputs that depend on the batch"),
        (lambda: Centering(forward_too=False), "gradients that depend on the batch"),
    ],
)
def test_a_scanned_step_whose_passes_disagree_is_an_error_at_the_first_update(script, make_layer, message):
    fork = patch_constructor(script, lambda agent: agent.rssm.posterior_net.append(make_layer()))
    with pytest.raises(UserError, match=message):
        make_learner(fork, amp=True).update()


class CountingReplay(common.Replay):
    def __init__(self, *args):
        super().__init__(*args)
        self.visits = torch.zeros(self.capacity * self.envs, device=self.device)
        self.totals = {"updates": torch.zeros((), device=self.device)}
        self.data["loss"] = torch.zeros(self.capacity, self.envs, device=self.device)

    def choose(self):
        self.totals["updates"] += 1
        return super().choose()

    def update_priorities(self, slots, losses):
        assert losses["image"].shape == slots.shape
        assert not losses["image"].requires_grad
        self.visits.index_add_(0, slots.flatten(), torch.ones(slots.numel()))
        self.data["loss"].view(-1)[slots] = losses["image"]


@pytest.mark.parametrize("total_timesteps", [240, 1000])  # the second one enlarges the replay
def test_a_replay_subclass_gets_the_losses_and_its_tensors_are_restored(total_timesteps, tmp_path):
    with open_run(tmp_path, replay_class=CountingReplay) as run:
        run_updates(run, 4)
    before = run.replay
    with open_run(tmp_path, "--total-timesteps", total_timesteps, replay_class=CountingReplay) as run:
        after = run.replay
    assert after.totals["updates"] == run.progress.updates
    assert after.visits.sum() == 8 * run.progress.updates
    assert torch.equal(after.visits[: len(before.visits)], before.visits)
    assert torch.equal(after.data["loss"].flatten() > 0, after.visits > 0)


def test_a_python_counter_on_a_replay_is_an_error(tmp_path):
    class Replay(common.Replay):
        def choose(self):
            self.call_count = getattr(self, "call_count", 0) + 1
            return super().choose()

    with pytest.raises(UserError, match="replay.call_count changed"), open_run(tmp_path, replay_class=Replay) as run:
        run_updates(run, 2)


class StepCountingAgent(dreamerv3.Agent):
    """Its action is a tenth of the steps so far in the episode, negated in training."""

    memory_size = 1

    def select_action(self, state, memory, evaluating):
        assert len(state) <= 2, "imagination must not call it"
        return (memory if evaluating else -memory) / 10, memory + 1


def test_select_action_is_for_acting_only_knows_evaluation_and_keeps_memory_within_an_episode(tmp_path):
    train(StepCountingAgent, tmp_path, *ACTION_REWARD_FLAGS)
    assert read_last(tmp_path, "charts/episodic_return") == pytest.approx(-4.5)
    assert read_last(tmp_path, "eval/return") == pytest.approx(4.5)


@pytest.mark.parametrize("actions", [CONTINUOUS, common.Actions(5, True)])
def test_eval_deterministic_takes_the_mode_in_evaluation_only(actions):
    agent = make_tiny_agent(dreamerv3, actions, eval_deterministic=True)
    obs = get_step(make_random_batch(agent, batch_size=64), 0)
    for evaluating in (True, False):
        policy = common.Policy(agent, 64, evaluating=evaluating)
        action = policy(obs)
        if actions.discrete:
            is_mode = torch.equal(action.argmax(-1), agent.actor.logits(policy.state).argmax(-1))
        else:
            is_mode = torch.equal(action, agent.actor(policy.state)[0])
        assert is_mode == evaluating


def test_eval_deterministic_does_not_bypass_an_overridden_sample_action(tmp_path):
    with pytest.raises(UserError, match="override select_action"):
        train(AnnealedAgent, tmp_path / "run", "--eval-deterministic")
    assert not (tmp_path / "run").exists()


class GrowingCore(common.RSSM):
    """Its h leaves [-1, 1], and it carries a step count that no head reads."""

    def __init__(self, size, actions):
        super().__init__(size._replace(context=1), actions)

    def observe(self, state, embed, action, is_first, noise=None):
        features, logits = super().observe(state[:, :-1], embed, action, is_first, noise)
        return torch.cat([features, common.reset(state[:, -1:], is_first) + 1], -1), logits

    def imagine(self, state, action):
        return torch.cat([super().imagine(state[:, :-1], action), state[:, -1:] + 1], -1)

    def compute_deter(self, state, action):
        return super().compute_deter(state, action) + 0.5


@pytest.mark.parametrize("script", [dreamerv3, tasksense])
def test_a_core_can_carry_more_than_the_heads_read(script, tmp_path):
    fork = make_fork(script, make_rssm=lambda self, size: GrowingCore(size, self.actions))
    train(fork.Agent, tmp_path, args_class=script.Args)
    agent, _ = common.load(tmp_path, fork.Agent, script.Args)
    assert len(agent.actor.logits[0].weight) == agent.size.state - 1 == 640
    steps = load_tensors(next(tmp_path.glob("replay/steps*")))
    assert steps["state"][..., :512].max() > 1
    assert torch.equal(steps["state"][..., -1] == 1, steps["is_first"])


@dataclasses.dataclass
class PlannerArgs(dreamerv3.Args):
    sample_count: int = common.operational_flag(4)


def test_an_operational_flag_may_change_on_a_resume_and_each_value_keeps_its_score(tmp_path):
    train(dreamerv3.Agent, tmp_path, "--total-timesteps", 20, args_class=PlannerArgs)
    train(dreamerv3.Agent, tmp_path, "--total-timesteps", 40, "--sample-count", 5, args_class=PlannerArgs)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["sample_count"], config["operational"]) == (5, ["sample_count"])
    for count in (5, 6):
        train(dreamerv3.Agent, tmp_path, "--eval-only", "--sample-count", count, args_class=PlannerArgs)
    scores = [json.loads(path.read_text()) for path in tmp_path.glob("eval/score-*.json")]
    assert sorted(str(score["operational"]) for score in scores) == ["{'sample_count': 6}", "{}"]
