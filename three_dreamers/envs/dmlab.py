"""DeepMind Lab, with NE-Dreamer's protocol."""

import numpy as np

from three_dreamers.args import RunArgs
from three_dreamers.console import fail, get_first_line
from three_dreamers.data import Actions
from three_dreamers.envs.base import Env

ACTION_SET = [  # yaw, pitch, strafe, forward, fire, jump, crouch
    [0, 0, 0, 1, 0, 0, 0],
    [0, 0, 0, -1, 0, 0, 0],
    [0, 0, -1, 0, 0, 0, 0],
    [0, 0, 1, 0, 0, 0, 0],
    [-20, 0, 0, 0, 0, 0, 0],
    [20, 0, 0, 0, 0, 0, 0],
    [-20, 0, 0, 1, 0, 0, 0],
    [20, 0, 0, 1, 0, 0, 0],
    [0, 0, 0, 0, 1, 0, 0],
]
TEST_MIXER_SEED = 0x600D5EED  # selects the held-out episode seeds that DreamerV3 and NE-Dreamer evaluate on


class DMLabEnv(Env):
    """A DMLab-30 level."""

    actions = Actions(len(ACTION_SET), discrete=True)
    renderer = "DeepMind Lab"
    limit = 3600  # NE-Dreamer's time limit; reaching it truncates the episode
    repeats_itself = True

    def __init__(self, args: RunArgs, seed: np.random.SeedSequence) -> None:
        level = args.env_id.removeprefix("dmlab/")
        if level.startswith("language_"):
            fail(f"--env-id {args.env_id} gives its task as text, and the agent sees only pixels")
        if not args.uses_pixels:
            fail(f"--env-id {args.env_id} observes only pixels, and this script sets uses_pixels = False")
        try:
            import deepmind_lab
        except ImportError:
            fail(f"--env-id {args.env_id} needs deepmind_lab, built from https://github.com/google-deepmind/lab")
        config = {"width": str(args.image_size), "height": str(args.image_size), "logLevel": "WARN"}
        if level.endswith("_test"):
            config |= {"allowHoldOutLevels": "true", "mixerSeed": str(TEST_MIXER_SEED)}
        try:
            self.lab = deepmind_lab.Lab(f"contributed/dmlab30/{level}", ["RGB_INTERLEAVED"], config)
        except RuntimeError as error:
            fail(f"--env-id {args.env_id} is not a DMLab-30 level, or can't start: {get_first_line(error)}")
        self.rng = np.random.default_rng(seed)
        self.repeat = args.action_repeat

    def reset(self) -> None:
        self.lab.reset(seed=int(self.rng.integers(2**31)))

    def step(self, action: np.ndarray) -> tuple[float, bool, bool]:
        reward = self.lab.step(np.array(ACTION_SET[action.argmax()], np.intc), num_steps=self.repeat)
        is_last = not self.lab.is_running()
        return reward, is_last, is_last  # as in both authors' code, a level's own timeout is terminal

    def frame(self) -> np.ndarray:
        if self.lab.is_running():  # a finished level has no observation, so repeat its last frame
            self.image: np.ndarray = self.lab.observations()["RGB_INTERLEAVED"]
        return self.image

    def close(self) -> None:
        self.lab.close()
