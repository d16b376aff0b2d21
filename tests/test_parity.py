"""Losses, gradients and optimizer steps against the authors' code, as recorded in tests/data."""

import pytest
import torch

import common
import dreamerv3
import ne_dreamer
from helpers import compute_relative_error
from parity import check_dreamerv3, load_reference
from three_dreamers.ops.compile import enable_compile


@pytest.mark.parametrize(
    "action_space, compile",
    [("continuous", False), ("discrete", False), pytest.param("continuous", True, marks=pytest.mark.slow)],
)
def test_dreamerv3_losses_and_gradients_match_the_reference(action_space, compile, monkeypatch):
    check_dreamerv3(action_space, compile, "cpu", monkeypatch)


def test_dreamerv3_matches_the_reference_on_the_gpu_convolution_path(monkeypatch):
    monkeypatch.setattr("three_dreamers.ops.conv.is_float32_on_cpu", lambda x, weight: False)
    check_dreamerv3("continuous", False, "cpu", monkeypatch)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_optimizer_matches_the_reference(compile):
    data, names = load_reference("optimizer"), ("weight", "bias", "scale")
    model = torch.nn.ParameterDict({name: data[f"param/{name}"].clone() for name in names})
    optimizer = common.LaProp(model, 1e-2, warmup=4)
    for step in range(8):
        with enable_compile(compile):
            optimizer.compute_gradients(sum((model[name] * data[f"grads/{name}"][step]).sum() for name in names))
            optimizer.step()
        for name in names:
            start = data[f"param/{name}"]
            assert compute_relative_error(model[name] - start, data[f"after/{name}"][step] - start) < 1e-4


def test_the_ne_dreamer_predictor_matches_the_reference():
    data = load_reference("ne_predictor")
    names = {"f_embed.": "state_token.", "a_embed.": "action_token.", "heads_next.0.": "head."}
    names |= {"transformer.layers.": "blocks.", "self_attn.in_proj_": "qkv.1.", "self_attn.out_proj": "out"}
    names |= {"norm1": "qkv.0", "norm2": "feed.0", "linear1": "feed.1", "linear2": "feed.3"}
    weights = {"positions": data.pop("param/pos_embed")[0]}
    projector = common.Linear(20, 12, bias=False)
    projector.load_state_dict({"weight": data.pop("param/projector.w.weight").T})
    for key, value in data.items():
        if key.startswith("param/"):
            for official_name, local_name in names.items():
                key = key.replace(official_name, local_name)
            weights[key.removeprefix("param/")] = value.t()
    transformer = ne_dreamer.Transformer(12, 3, 12, length=5, width=16)
    transformer.load_state_dict(weights)
    prediction = transformer(projector(data["in/state"]), data["in/action"], torch.zeros(3, 5, dtype=torch.bool), True)
    assert compute_relative_error(prediction[:, :4], data["out/prediction"]) < 1e-4


def test_parameter_counts_at_12m():
    agent = dreamerv3.Agent(dreamerv3.Args(), common.Actions(6, False))
    counts = {name: sum(p.numel() for p in x.parameters() if p.requires_grad) for name, x in agent.named_children()}
    assert sum(counts.values()) == 10_494_158
    assert counts == dict(
        rssm=5_979_648, decoder=1_272_003, critic=853_503, actor=791_052, reward=721_407, cont=656_129,
        encoder=220_416, slow_critic=0,
    )  # fmt: skip
