"""Gymnasium environments for the tests, as gym/toy_envs:<name>-v0."""

import os
import random
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Counter(gym.Env):
    """Encodes its step count, its last action, a random tag and its episode's length in four horizontal stripes.

    The reward is count + action / 10. Episodes of odd length end in a terminal step, the others at a time limit.
    """

    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = spaces.Discrete(4, start=2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.tag = int(self.np_random.integers(16, 256))
        self.count, self.length = 0, int(self.np_random.integers(5, 20))
        return self.make_image(0), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.count < self.length
        self.count += 1
        is_last, is_odd = self.count == self.length, self.length % 2 == 1
        return self.make_image(action), self.count + action / 10, is_last and is_odd, is_last and not is_odd, {}

    def make_image(self, action):
        stripes = np.array([self.count, action, self.tag, self.length], np.uint8).repeat(16)
        return np.broadcast_to(stripes[:, None, None], (64, 64, 3)).copy()


class Faulty(Counter):
    def __init__(self, fault):
        self.fault, self.total_steps = fault, 0

    def step(self, action):
        self.total_steps += 1
        image, reward, *rest = super().step(action)
        return image, self.fault() if self.total_steps == 30 else reward, *rest


class CustomSpaces(gym.Env):
    """Any spaces; the observation is always the upper bound."""

    def __init__(self, observation_space=Counter.observation_space, action_space=Counter.action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        space = self.observation_space
        return {key: x.high for key, x in space.items()} if isinstance(space, spaces.Dict) else space.high, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.reset()[0], float(np.sum(action)), False, False, {}


gym.register("Counter-v0", Counter)
FAULTS = {"Raises": lambda: 1 / 0, "Dies": lambda: os._exit(3), "Hangs": lambda: time.sleep(100), "Nan": lambda: np.nan}
for name, fault in FAULTS.items():
    gym.register(f"{name}-v0", Faulty, kwargs={"fault": fault}, disable_env_checker=True)
SPACES = {
    "Gray": {"observation_space": spaces.Box(0, 255, (84, 84), np.uint8)},
    "OneChannel": {"observation_space": spaces.Box(0, 255, (84, 84, 1), np.uint8)},
    "ChannelsFirst": {"observation_space": spaces.Box(0, 255, (3, 48, 96), np.uint8)},
    "Float": {"observation_space": spaces.Box(0, 1, (32, 32, 3), np.float32)},
    "Nested": {"observation_space": spaces.Dict(a=spaces.Box(0, 1, (4,)), pixels=Counter.observation_space)},
    "Stacked": {"observation_space": spaces.Box(0, 255, (4, 84, 84), np.uint8)},
    "StateOnly": {"observation_space": spaces.Box(0, 1, (4,))},
    "Multi": {"action_space": spaces.MultiDiscrete([2, 3])},
    "Bounded": {"action_space": spaces.Box(np.float32([[0, -np.inf]]), np.float32([[10, np.inf]]))},
}
for name, kwargs in SPACES.items():
    gym.register(f"{name}-v0", CustomSpaces, kwargs=kwargs, disable_env_checker=True)


class Camera(gym.Env):
    """Returns a constant `observation`, and a red image from render()."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    action_space = Counter.action_space

    def __init__(self, space, observation, render_mode=None):
        self.observation_space, self.observation, self.render_mode = space, observation, render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}

    def render(self):
        return np.full((20, 30, 3), (200, 0, 0), np.uint8)


LEVEL = np.random.random()


class Levels(Counter):
    """Its rewards come from the global generators."""

    def step(self, action):
        image, _, *rest = super().step(action)
        return (
            image,
            LEVEL + self.action_space.sample() + np.random.random() + random.random() + float(torch.rand(())),
            *rest,
        )


class Glitchy(Counter):
    def step(self, action):
        if self.np_random.random() < 1 / 100:
            raise RuntimeError("simulator glitch")
        return super().step(action)


class Parent(Counter):
    """Starts two processes and ends one of them itself. Their ids go to the file $CHILDREN."""

    def __init__(self):
        self.children = [subprocess.Popen(["sleep", "100"]) for _ in range(2)]
        with open(os.environ["CHILDREN"], "a") as file:
            print(*(child.pid for child in self.children), file=file)

    def close(self):
        self.children[0].terminate()
        with open(os.environ["CHILDREN"] + ".ended", "a") as file:
            print(self.children[0].wait(), file=file)


class Barrier(Counter):
    """Its constructor returns only once two processes have entered it. They mark that in the directory $BARRIER."""

    def __init__(self):
        directory = Path(os.environ["BARRIER"])
        (directory / str(os.getpid())).touch()
        deadline = time.monotonic() + 60
        while len(list(directory.iterdir())) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)


class Configurable(Counter):
    def __init__(self, name, **kwargs):
        if name == "unknown":
            raise ValueError("no such task")
        self.kwargs = {"name": name} | kwargs


class IgnoresSeed(Counter):
    """Like Meta-World, it does not pass reset's seed on."""

    def reset(self, seed=None, options=None):
        self.tag = 255
        return super().reset()


for env_class in (Levels, Glitchy, Parent, Barrier, Configurable, IgnoresSeed):
    gym.register(f"{env_class.__name__}-v0", env_class)


class ActionReward(gym.Env):
    """The reward equals the action, so the return of its ten steps identifies the policy."""

    observation_space = Counter.observation_space
    action_space = spaces.Box(-1, 1, (1,), np.float32)
    image = np.full((64, 64, 3), 128, np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.image.copy(), {}

    def step(self, action):
        self.step_count += 1
        return self.image.copy(), float(action[0]), self.step_count == 10, False, {}


gym.register("ActionReward-v0", ActionReward)
