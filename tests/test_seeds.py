"""--seed determines every random sample, and evaluation, logging and checkpoints do not affect training."""

import random
import sys
import warnings

import numpy as np
import pytest
import torch

import dreamerv3
from env_helpers import open_envs, roll_out
from helpers import SCRIPTS, SMALL_IMAGE_FLAGS, make_toy_flags, run_main
from three_dreamers.files import load_tensors
from three_dreamers.rng import RngState, RngStream, derive_seed

LEVELS_ENV_ID = "gym/toy_envs:Levels-v0"


def sample_global_rngs():
    return random.random(), np.random.random(), float(torch.rand((), dtype=torch.float64))


def test_rng_streams_are_distinct_and_restore_the_outer_state():
    samples = []
    with RngState(derive_seed(0, RngStream.LEARNING)):
        for seed in (1, 2, 1 + 2**32):
            for rng_stream in RngStream:
                for index in (0, 1):
                    with RngState(derive_seed(seed, rng_stream, index)):
                        samples += sample_global_rngs()
        outer_samples = sample_global_rngs()
    with RngState(derive_seed(0, RngStream.LEARNING)):
        assert sample_global_rngs() == outer_samples
    assert len(set(samples)) == len(samples) == 3 * len(RngStream) * 2 * 3


@pytest.mark.slow
def test_environments_that_use_the_global_generators_are_distinct_and_repeatable(monkeypatch):
    def get_rewards(**settings):
        with open_envs(LEVELS_ENV_ID, 3, **settings) as envs:
            return roll_out(envs, 2).reward[1].tolist()

    first = get_rewards(workers=3)
    monkeypatch.delitem(sys.modules, "toy_envs", raising=False)  # it samples at import
    with warnings.catch_warnings(action="ignore"):
        assert get_rewards(workers=0) == first
    others = [*get_rewards(workers=1, seed=2), *get_rewards(workers=1, stream=(RngStream.EVALUATION_ENVS, 0))]
    assert get_rewards(workers=1) == first
    assert len({*first, *others}) == 9


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_evaluation_logging_and_checkpoint_intervals_do_not_affect_the_weights(script, tmp_path):
    flags_by_run = {"a": [], "b": ["--eval-every", 14, "--eval-episodes", 3, "--log-every", 6, "--save-every", 50]}
    shared_flags = ["--env-id", LEVELS_ENV_ID, "--total-timesteps", 120, *SMALL_IMAGE_FLAGS]
    for name, flags in flags_by_run.items():
        run_main(script, *make_toy_flags(tmp_path / name, *shared_flags, *flags))
    first, second = (load_tensors(tmp_path / name / "checkpoint.pt") for name in flags_by_run)
    assert first["optimizer"]["count"] > 5
    assert all(torch.equal(x, second["weights"][name]) for name, x in first["weights"].items())


@pytest.mark.slow
def test_the_global_rngs_are_seeded_for_a_script(tmp_path, monkeypatch):
    samples, after_update = [], dreamerv3.Agent.after_update
    monkeypatch.setattr(
        dreamerv3.Agent, "after_update", lambda *args: (samples.append(sample_global_rngs()), after_update(*args))
    )
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_main(dreamerv3, *make_toy_flags(tmp_path / name, "--total-timesteps", 36, "--seed", seed))
    assert len(samples) == 3
    assert samples[0] == samples[1]
    assert not set(samples[0]) & set(samples[2])
