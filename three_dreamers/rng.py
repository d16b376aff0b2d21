"""Independent random number streams, all derived from --seed."""

import enum
import random

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

CPU = torch.device("cpu")


class RngStream(enum.IntEnum):
    TRAINING_ENVS = 0
    EVALUATION_ENVS = 1
    PROBE_ENVS = 2  # episodes for the probes
    TEST_ENVS = 3  # held-out episodes for the probes
    LEARNING = 4
    EVALUATION_ACTIONS = 5
    SETUP = 6


def derive_seed(seed: int, stream: RngStream, index: int = 0) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(int(stream), index))


class RngState:
    """A private state for each global generator: Python's, NumPy's and torch's.

    Inside its with block, all sampling uses that state. The block leaves the global states unchanged.
    """

    def __init__(self, seed: np.random.SeedSequence, device: torch.device = CPU) -> None:
        seeds = seed.generate_state(8, np.uint64).tolist()[4:]  # the first half is left to the seed's other users
        self.python = random.Random(seeds[0]).getstate()
        self.numpy: np.random.BitGenerator = np.random.MT19937(seeds[1])
        self.cpu = torch.Generator().manual_seed(seeds[2]).get_state()
        self.device = device
        if device.type == "cuda":
            self.cuda = torch.Generator(device).manual_seed(seeds[3]).get_state()

    def swap(self) -> None:
        """Exchange the states held here with the global ones."""
        previous = random.getstate(), get_bit_generator(), torch.get_rng_state()
        random.setstate(self.python)
        set_bit_generator(self.numpy)
        torch.set_rng_state(self.cpu)
        self.python, self.numpy, self.cpu = previous
        if self.device.type == "cuda":
            cuda = torch.cuda.get_rng_state(self.device)
            torch.cuda.set_rng_state(self.cuda, self.device)
            self.cuda = cuda

    def __enter__(self) -> None:
        self.swap()

    def __exit__(self, *error: object) -> None:
        self.swap()


def get_rng_snapshot(device: torch.device) -> tuple[object, ...]:
    """Return a value that changes whenever a global generator is used."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return random.getstate(), repr(np.random.get_state(legacy=False)), *(state.tolist() for state in states)
