"""Loads the reference values in tests/data, and compares one DreamerV3 update with them."""

import re

import numpy as np
import torch
import torch.nn.functional as F

import common
import dreamerv3
from helpers import CONTINUOUS, DISCRETE, ROOT, compute_relative_error, make_tiny_args
from three_dreamers.ops.compile import enable_compile
from three_dreamers.training.learner import StagedReplay

BOOLEAN_FIELDS = ("is_first", "is_last", "is_terminal")
# Official module name to local name. A layer's norm is the next module in its Sequential.
LAYERS = {
    **{f"enc/cnn{i}": f"encoder.stages.{2 * i}" for i in range(4)},
    "dyn/dynin0": "rssm.from_h.0",
    "dyn/dynin1": "rssm.from_z.0",
    "dyn/dynin2": "rssm.from_action.0",
    "dyn/obs0": "rssm.posterior_net.0",
    "dyn/prior0": "rssm.prior_net.0",
    "dyn/prior1": "rssm.prior_net.2",
    "dec/sp1": "decoder.from_z.0",
}
MODULES = LAYERS | {
    f"{official_name}norm": f"{local_name[:-1]}{int(local_name[-1]) + 1}"
    for official_name, local_name in LAYERS.items()
}
MODULES |= {
    "dyn/dynhid0": "rssm.mix",
    "dyn/dynhid0norm": "rssm.mix_norm",
    "dyn/dyngru": "rssm.gates",
    "dyn/obslogit": "rssm.posterior_net.2",
    "dyn/priorlogit": "rssm.prior_net.4",
    "dec/sp0": "decoder.from_h",
    "dec/sp2": "decoder.from_z.2",
    "dec/spnorm": "decoder.norms.0",
    **{f"dec/conv{2 - i}": f"decoder.convs.{i}" for i in range(3)},
    **{f"dec/conv{2 - i}norm": f"decoder.norms.{i + 1}" for i in range(3)},
    "dec/imgout": "decoder.convs.3",
    "rew/head/logits": "reward.mlp.2",
    "con/head/logit": "cont.2",
    "val/head/logits": "critic.mlp.6",
    "slowval/head/logits": "slow_critic.mlp.6",
    "pol/head/action/mean": "actor.mean",
    "pol/head/action/stddev": "actor.std",
    "pol/head/action/logits": "actor.logits.6",
}


def load_reference(name):
    return {key: torch.from_numpy(value) for key, value in np.load(ROOT / f"tests/data/{name}.npz").items()}


def convert_parameters(data, prefix, discrete):
    bodies = {"rew": "reward.mlp", "con": "cont", "val": "critic.mlp", "slowval": "slow_critic.mlp"}
    bodies["pol"] = "actor.logits" if discrete else "actor.body"
    result = {}
    for key, value in data.items():
        if key.startswith(prefix):
            module, parameter_name = key.removeprefix(prefix).rsplit("/", 1)
            match = re.fullmatch(r"(\w+)/mlp/(linear|norm)(\d)", module)
            local_name = f"{bodies[match[1]]}.{2 * int(match[3]) + (match[2] == 'norm')}" if match else MODULES[module]
            value = value.permute(3, 0, 1, 2) if value.ndim == 4 else value
            result[f"{local_name}.{parameter_name.replace('kernel', 'weight')}"] = value.float()
    return result


def check_dreamerv3(action_space, compile, device, monkeypatch):
    data, discrete = load_reference(f"dreamerv3_{action_space}"), action_space == "discrete"
    data = {key: value.to(device) for key, value in data.items()}
    noises = {tuple(data[f"noise/{name}"].shape): data[f"noise/{name}"] for name in ("posterior", "prior", "action")}

    def sample_onehot(probs, noise=None):
        return F.one_hot((probs.log() + noises[tuple(probs.shape)]).argmax(-1), probs.shape[-1]).float()

    monkeypatch.setattr(common, "sample_onehot", sample_onehot)
    monkeypatch.setattr(common, "sample_normal", lambda mean, std: mean + std * noises[(12, 3)])

    args, actions = make_tiny_args(dreamerv3), DISCRETE if discrete else CONTINUOUS
    agent = dreamerv3.Agent(args, actions).to(device)
    buffers = {"return_range": data["start/return_range"], "update_count": agent.update_count}
    agent.load_state_dict(convert_parameters(data, "param/", discrete) | buffers)
    fields = {name: data[f"batch/{name}"] for name in ("image", "reward", "prev_action", *BOOLEAN_FIELDS)}
    if discrete:
        fields["prev_action"] = F.one_hot(fields["prev_action"].long(), 5).float()
    batch = common.Batch(**fields, start=torch.cat([data["start/deter"], data["start/stoch"].flatten(1)], -1))

    optimizer, replay, loss_outputs, loss = common.LaProp(agent, 0.0), StagedReplay(batch.fields()), [], agent.loss
    agent.loss = lambda batch: loss_outputs.append(loss(batch)) or loss_outputs[0]
    with enable_compile(compile, device):
        metrics = agent.update(replay, optimizer)
    states = replay.states

    errors = {
        name: compute_relative_error(term.view(2, -1), data[f"loss/{name}"])
        for name, term in loss_outputs[0][1].items()
    }
    assert {f"loss/{name}" for name in [*errors, "total"]} == {key for key in data if key.startswith("loss/")}
    errors["total"] = compute_relative_error(metrics["losses/total"], data["loss/total"])
    errors["states"] = compute_relative_error(states, torch.cat([data["out/deter"], data["out/stoch"].flatten(2)], -1))
    errors["embedding"] = compute_relative_error(agent.encode(batch.image), data["out/embedding"])
    errors["range"] = compute_relative_error(agent.return_range, data["out/return_range"])
    expected = convert_parameters(data, "grad/", discrete)
    assert expected.keys() == optimizer.grads.keys()
    errors |= {name: compute_relative_error(grad, expected[name]) for name, grad in optimizer.grads.items()}
    print(f"largest relative error: {max(errors.values()):.1e}")
    assert not {name: error for name, error in errors.items() if not error < 1e-4}
