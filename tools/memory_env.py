"""MiniGrid's Memory task in pixels. An object is seen at one end of a corridor, and its match is picked at the other.

--env-id gym/tools.memory_env:Memory-v0 is the task as it is, with a view three cells wide. Match-v0 shows every
episode its cue, and TexturedMatch-v0 adds task-irrelevant textures.
"""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from minigrid.core.actions import Actions
from minigrid.core.world_object import Ball, Box, Key
from minigrid.envs import MemoryEnv
from minigrid.wrappers import ImgObsWrapper, RGBImgPartialObsWrapper

OBJECTS = (Key, "green"), (Ball, "red"), (Box, "yellow")
GRID_SIZE = 15  # the choice comes 8 steps after the cue was last in view
VIEW_SIZE = 5  # cells, the minimum that shows both objects
CUE_FRAMES = 4
WALL_GRAY = 146  # as MiniGrid renders a wall that is in view


class Match(MemoryEnv):
    """The agent waits beside the cue, moves down the corridor, and turns left or right. The match has reward 1.

    The other object is one of two, so the cue is informative about the last frames, as well as about the reward.
    The two objects are visible for object_frames frames, and only the action at the last of those counts.
    """

    def __init__(self, object_frames: int = 1, render_mode: str | None = None) -> None:
        self.object_frames = object_frames
        super().__init__(GRID_SIZE, agent_view_size=VIEW_SIZE, render_mode=render_mode)
        self.action_space = gym.spaces.Discrete(2)  # MiniGrid's left and right

    def _gen_grid(self, width: int, height: int) -> None:
        super()._gen_grid(width, height)
        middle = height // 2
        self.agent_pos = 1, middle
        self.junction = width - 2
        self.junction_steps = 0
        self.match_side = Actions.left if self.success_pos[1] < middle else Actions.right
        cue, other = (OBJECTS[index] for index in self.np_random.permutation(len(OBJECTS))[:2])
        left, right = (cue, other) if self.match_side == Actions.left else (other, cue)
        objects = {(1, middle - 1): cue, (self.junction, middle - 2): left, (self.junction, middle + 2): right}
        for position, (cls, color) in objects.items():
            self.grid.set(*position, cls(color))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self.step_count < CUE_FRAMES - 1:
            return super().step(Actions.done)  # a no-op
        column, middle = self.agent_pos
        if column == self.junction - VIEW_SIZE:  # the objects are visible from the next cell, so skip to the choice
            self.agent_pos = self.junction - 1, middle
        if column < self.junction:
            return super().step(Actions.forward)
        self.junction_steps += 1
        if self.junction_steps < self.object_frames:
            return super().step(Actions.done)
        observation, *_ = super().step(action)
        return observation, float(action == self.match_side), True, False, {}


class Textured(gym.ObservationWrapper):
    """Colors each wall cell. The colors are resampled for every frame, so they are unpredictable."""

    def observation(self, observation: np.ndarray) -> np.ndarray:
        colors = self.np_random.integers(256, size=(VIEW_SIZE, VIEW_SIZE, 3), dtype=np.uint8)
        cell_size = len(observation) // VIEW_SIZE
        texture = colors.repeat(cell_size, 0).repeat(cell_size, 1)
        is_wall = (observation == WALL_GRAY).all(-1, keepdims=True)
        return np.where(is_wall, texture, observation)


def make_memory() -> gym.Env:
    return RGBImgPartialObsWrapper(gym.make("MiniGrid-MemoryS7-v0", agent_view_size=3))


def make_match(textured: bool, object_frames: int = 1) -> gym.Env:
    env = ImgObsWrapper(RGBImgPartialObsWrapper(Match(object_frames)))
    return Textured(env) if textured else env


gym.register("Memory-v0", f"{__name__}:make_memory")
gym.register("Match-v0", f"{__name__}:make_match", kwargs={"textured": False})
gym.register("TexturedMatch-v0", f"{__name__}:make_match", kwargs={"textured": True})
