"""What a single-file variant can override, and the errors that its mistakes raise."""

import dataclasses
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import FakeTensorMode

import common
import dreamerv3
import forks
import ne_dreamer
import tasksense
from helpers import (
    CONTINUOUS,
    SCRIPTS,
    NoHostData,
    compute_gradients,
    compute_relative_error,
    get_modules_with_gradient,
    make_fork,
    make_learner,
    make_random_batch,
    make_tiny_agent,
    make_toy_flags,
    patch_constructor,
    read_events,
    read_metrics,
    run_main,
    run_python,
)
from three_dreamers.config import from_json, read_config, to_json
from three_dreamers.console import UserError
from three_dreamers.files import load_tensors

RAMP_ENV_FLAGS = "--env-id", "own/ramp"


@pytest.mark.slow
def test_a_custom_environment_reads_its_flags_in_workers_and_its_extras_reach_the_batch(tmp_path):
    flags = make_toy_flags(
        tmp_path, *RAMP_ENV_FLAGS, "--workers", 2, "--stride", 3, "--total-timesteps", 80, "--bonus-scale", -1
    )
    result = run_python(forks.__file__, *flags, "--notes", "a/b", "--widths", 1, 2, "--color", "BLUE")
    assert result.returncode == 0, result.stderr
    run_main(forks, "--run-dir", tmp_path, "--total-timesteps", 160, "--workers", 0, "--notes", "a/b", "--widths", 1, 2)

    rows = [row for row in read_metrics(tmp_path) if "losses/total" in row]
    assert [(row["charts/mismatch"], row["charts/stride"]) for row in rows] == [(0, 3)] * 4
    assert rows[-1]["eval/return"] == 7
    assert rows[-1]["charts/own"] == 2  # the reward of 1 from each of the two environments
    assert {row["step"] for row in read_metrics(tmp_path) if "charts/own" in row} >= set(range(2, 161, 2))
    assert rows[-1]["charts/imagined_return"] < -1  # the bonus; an untrained reward head predicts 0
    histograms = [value.histo for _, value in read_events(tmp_path)["histograms/count"]]
    assert [x.num for x in histograms] == [8] * 4
    assert max(x.max for x in histograms) == 21

    agent, args = common.load(tmp_path, forks.Agent)
    assert (args.notes, args.widths, args.color) == (Path("a/b"), (1, 2), forks.Color.BLUE)
    assert agent.extras == {"count": (), "halves": (2, 3)}
    assert agent.updates == rows[-1]["charts/updates"]


@pytest.mark.slow
def test_a_fork_compiles_without_graph_breaks_and_is_capturable(tmp_path):
    torch.compiler.reset()
    counters.clear()
    args = common.parse(forks.Args, make_toy_flags(tmp_path, *RAMP_ENV_FLAGS, "--compile"))
    with torch.compiler.set_stance(force_backend="eager"), common.Run(args, forks.Agent, forks.NewestReplay) as run:
        for _ in range(12):
            run.envs.send(run.act(obs := run.observe()))
            run.replay.add(obs, run.policy.state)
        run.learner.update()
        graph_count = counters["stats"]["unique_graphs"]
        run.learner.update()
        assert not counters["graph_break"]
        assert counters["stats"]["unique_graphs"] == graph_count >= 6

        batch, _ = run.replay.sample()
        assert torch.equal(batch.image[:, -1], obs.image)  # NewestReplay samples the latest rows
        run.learner.compile = False
        with FakeTensorMode(allow_non_fake_inputs=True), NoHostData():
            run.learner.update()


def test_replay_stores_a_continuous_latent_unchanged(tmp_path):
    args = common.parse(forks.Args, make_toy_flags(tmp_path, *RAMP_ENV_FLAGS))
    with common.Run(args, forks.Agent, forks.NewestReplay) as run:
        states = []
        for _ in range(5):
            run.envs.send(run.act(obs := run.observe()))
            run.replay.add(obs, run.policy.state)
            states.append(run.policy.state.clone())
        assert torch.equal(run.replay.sample()[0].start, states[0])
        assert states[0].shape == (2, 512 + 6)


def test_latents_that_differ_between_acting_and_training_are_rejected():
    def world_loss(self, batch):
        states, losses, metrics = dreamerv3.Agent.world_loss(self, batch)
        return states * 0.5, losses, metrics

    with pytest.raises(UserError, match="z is not one-hot"):
        make_learner(make_fork(dreamerv3, world_loss=world_loss)).update()


def test_the_actor_loss_trains_only_the_modules_in_actor_loss_trains():
    agent = make_tiny_agent(make_fork(dreamerv3, actor_loss=forks.Agent.actor_loss))
    batch = make_random_batch(agent)
    assert get_modules_with_gradient(compute_gradients(agent, agent.loss(batch)[1]["policy"].mean())) == {"actor"}
    agent.actor_loss_trains.add("rssm")
    assert get_modules_with_gradient(compute_gradients(agent, agent.loss(batch)[1]["policy"].mean())) == {
        "actor",
        "rssm",
    }
    agent.actor_loss_trains.add("crtic")
    with pytest.raises(UserError, match="crtic, which is no submodule"):
        agent.loss(batch)
    assert all(x.requires_grad for x in agent.critic.parameters())


def test_the_world_model_loss_does_not_train_the_actor_or_the_critic():
    def terms(self, batch, states, posterior):
        return {"rew": self.critic(states).square().sum(-1) + self.actor.sample(states).sum(-1)}, {}

    agent = make_tiny_agent(make_fork(dreamerv3, terms=terms))
    assert get_modules_with_gradient(
        compute_gradients(agent, agent.loss(make_random_batch(agent))[1]["rew"].mean())
    ) == {"rssm", "encoder"}


def test_a_module_that_no_loss_trains_is_reported(capsys):
    make_learner(patch_constructor(dreamerv3, lambda agent: setattr(agent, "spare", common.Linear(2, 2)))).update()
    assert capsys.readouterr().out.startswith("No loss trains spare.")


@pytest.mark.parametrize("amp", [False, True])
def test_after_update_receives_float32_weights_and_its_edits_persist(amp):
    def after_update(self, weights):
        assert {x.dtype for x in weights.values()} == {torch.float32}
        weights["rssm.gates.weight"].fill_(0.25)

    learner = make_learner(make_fork(dreamerv3, after_update=after_update), amp=amp)
    learner.update()
    assert learner.agent.rssm.gates.weight.eq(0.25).all()


@pytest.mark.parametrize("amp", [False, True])
def test_weights_loaded_between_updates_persist(amp):
    learner = make_learner(dreamerv3, amp=amp)
    learner.update()
    actor_weight = learner.optimizer.weights["actor.body.0.weight"].clone()
    loaded = {name: torch.full_like(x, 0.125) for name, x in learner.agent.encoder.state_dict().items()}
    learner.agent.encoder.load_state_dict(loaded)
    learner.update()
    assert all(
        compute_relative_error(learner.optimizer.weights[f"encoder.{name}"], x) < 1e-4 for name, x in loaded.items()
    )
    assert compute_relative_error(learner.optimizer.weights["actor.body.0.weight"], actor_weight) < 1e-4


@pytest.mark.parametrize("sample_noise", [lambda: torch.rand(()), np.random.random, random.random])
@pytest.mark.parametrize("script", [dreamerv3, tasksense])  # on a CPU, these cover two_pass=True and False
def test_sampling_inside_a_scanned_step_is_an_error_at_the_first_update(script, sample_noise):
    class NoisyCore(common.RSSM):
        def observe(self, state, embed, *inputs):
            return super().observe(state, embed * sample_noise(), *inputs)

    learner = make_learner(make_fork(script, make_rssm=lambda self, size: NoisyCore(size, self.actions)))
    with pytest.raises(UserError, match="samples random numbers"):
        learner.update()


@pytest.mark.parametrize(
    "patch, message",
    [
        (lambda agent: agent.scales.update(kl=2.0), r'scales\["kl"\] has no loss term'),
        (lambda agent: agent.scales.pop("image"), "no entry for the loss term image"),
        (lambda agent: agent.rates.update(encodr=1e-3), "encodr, which is no submodule"),
        (lambda agent: agent.rates.update({"rssm.prior": 1e-3}), "rssm.prior, which is no submodule"),
    ],
)
def test_a_misspelled_loss_scale_or_learning_rate_key_is_rejected(patch, message):
    with pytest.raises(UserError, match=message):
        make_learner(patch_constructor(dreamerv3, patch)).update()


def test_the_most_specific_learning_rate_takes_precedence():
    script = patch_constructor(dreamerv3, lambda agent: agent.rates.update({"rssm.prior_net": 0.5, "rssm": 0.25}))
    optimizer = make_learner(script, learning_rate=0.125).optimizer
    rates = dict(zip(optimizer.params, optimizer.rates.tolist(), strict=True))
    assert [rates[f"{module_name}.0.weight"] for module_name in ("rssm.prior_net", "rssm.from_h", "cont")] == [
        0.5,
        0.25,
        0.125,
    ]


@dataclasses.dataclass
class Nested:
    path: Path
    sizes: tuple[int, float]


@pytest.mark.parametrize(
    "value, hint",
    [
        (Path("runs/a"), Path | None),
        (None, Path | None),
        ((Path("a"), Path("b")), tuple[Path, ...]),
        ((1, "a"), tuple[int, str] | None),
        ([1.5], list[float]),
        ({"a", "b"}, set[str]),
        ({3: Path("a")}, dict[int, Path]),
        ("auto", int | str),
        (7, int | str),
        (Nested(Path("x"), (1, 2.0)), Nested),
    ],
)
def test_a_setting_keeps_its_type_through_json(value, hint):
    restored = from_json(to_json(value), hint)
    assert restored == value
    assert type(restored) is type(value)
    if not isinstance(value, set):  # a set's repr has no fixed order
        assert repr(restored) == repr(value)


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(
    "setting, expected_changed",
    [
        ({"horizon": 3}, {"policy", "value", "repval"}),
        ({"discount": 0.5}, {"con", "repval"}),
        ({"return_lambda": 0.1}, {"policy", "value", "repval"}),
        ({"entropy_scale": 1.0}, {"policy"}),
        ({"free_nats": 100.0}, {"dyn", "rep"}),
    ],
)
def test_each_hyperparameter_changes_its_terms_and_no_others(script, setting, expected_changed):
    def compute_losses(agent):
        batch = make_random_batch(agent)
        return {name: term.mean() for name, term in agent.loss(batch)[1].items()}

    before, after = compute_losses(make_tiny_agent(script)), compute_losses(make_tiny_agent(script, **setting))
    assert {name for name in before if before[name] != after[name]} == expected_changed


def test_the_kl_scales_are_flags():
    agent = make_tiny_agent(ne_dreamer, dyn_scale=2.0, rep_scale=3.0)
    assert agent.total_loss({"dyn": torch.tensor(1.0), "rep": torch.tensor(10.0)}) == 32


@pytest.mark.slow
@pytest.mark.parametrize("script, image_size", [(dreamerv3, 32), (tasksense, 48), (tasksense, 128), (ne_dreamer, 96)])
def test_other_image_sizes_train(script, image_size, tmp_path):
    flags = (
        "--env-id",
        "cartpole_balance",
        "--action-repeat",
        100,
        "--total-timesteps",
        3000,
        "--image-size",
        image_size,
    )
    run_main(script, *make_toy_flags(tmp_path, *flags, "--eval-every", 3000, "--save-every", 3000, "--log-every", 3000))
    assert {"eval/return", "losses/total"} <= read_metrics(tmp_path)[-1].keys()
    assert load_tensors(next(tmp_path.glob("replay/frames*")))["image"].shape[2:] == (image_size, image_size, 3)


@pytest.mark.slow
def test_init_from_copies_all_or_the_named_modules_and_prints_which(tmp_path, capsys):
    run_main(dreamerv3, *make_toy_flags(tmp_path / "parent", "--total-timesteps", 80, "--learning-rate", 1))
    parent_weights = load_tensors(tmp_path / "parent/checkpoint.pt")["weights"]

    def get_copied_modules(script, name, *flags):
        args = common.parse(
            script.Args, make_toy_flags(tmp_path / name, "--init-from", tmp_path / "parent", "--seed", 2, *flags)
        )
        with common.Run(args, script.Agent) as run:
            weights = run.agent.state_dict()
            differing_keys = {
                key for key, x in weights.items() if key not in parent_weights or not x.equal(parent_weights[key])
            }
            assert run.progress.step == 0
            assert run.learner.optimizer.count == 0
        return {key.split(".")[0] for key in parent_weights} - {key.split(".")[0] for key in differing_keys}

    all_modules = {key.split(".")[0] for key in parent_weights} - {"update_count"}  # a new run counts from 0
    assert get_copied_modules(dreamerv3, "all") == all_modules
    assert get_copied_modules(ne_dreamer, "some", "--init-parts", "encoder", "rssm") == {"encoder", "rssm", "decoder"}
    output = capsys.readouterr().out
    assert "weights     encoder, rssm from" in output
    assert "; new: " in output
    with pytest.raises(UserError, match="has no matching projector, transformer; try --init-parts .*encoder"):
        get_copied_modules(ne_dreamer, "rejected")
    with pytest.raises(UserError, match="encodr, which is no submodule"):
        get_copied_modules(dreamerv3, "rejected", "--init-parts", "encodr")
    assert not (tmp_path / "rejected").exists()

    (tmp_path / "parent").rename(tmp_path / "moved")  # a resume does not need it
    run_main(ne_dreamer, "--run-dir", tmp_path / "some", "--total-timesteps", 20)
    assert read_config(tmp_path / "some")["init_parts"] == ["encoder", "rssm"]


def test_initial_logit_accepts_a_negative_value():
    agent = tasksense.Agent(common.parse(tasksense.Args, ["--initial-logit", "-2", "--size", "1m"]), CONTINUOUS)
    assert agent.attention[-1].bias.eq(-2).all()


@pytest.mark.slow
def test_a_variant_without_its_own_args_class_is_rejected(tmp_path):
    code = "import common, dreamerv3\nclass Agent(dreamerv3.Agent): pass\ncommon.Run(dreamerv3.Args(), Agent)"
    (tmp_path / "mine.py").write_text(code)
    assert "class Args(dreamerv3.Args)" in run_python("mine.py", cwd=tmp_path).stderr
    assert not (tmp_path / "runs").exists()


def test_a_nan_metric_is_omitted_and_does_not_stop_training():
    def terms(self, batch, states, posterior):
        return dreamerv3.Agent.terms(self, batch, states, posterior)[0], {"charts/mine": torch.tensor(torch.nan)}

    learner = make_learner(make_fork(dreamerv3, terms=terms))
    for _ in range(2):
        learner.update()
    metrics = learner.metrics.pop_means()
    assert "charts/mine" not in metrics
    assert metrics["losses/dyn"] >= 1
