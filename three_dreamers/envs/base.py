"""The interface of an environment."""

from typing import Any

import numpy as np

from three_dreamers.data import Actions

UNBOUNDED = 1e9  # an action bound of this magnitude counts as infinite


class Env:
    """One environment. EnvRunner repeats each action, truncates episodes at `limit` and resets after their end."""

    actions: Actions
    renderer = "the script's own"  # the source of the frames, printed at the start of a run
    limit = 108_000  # time limit in environment steps, so that evaluation ends even if an episode does not
    repeats_itself = False  # whether one call of step already takes --action-repeat environment steps

    def reset(self) -> None:
        raise NotImplementedError

    def step(self, action: np.ndarray) -> tuple[float, bool, bool]:
        """Apply `action` (A,), in [-1, 1] or one-hot. Return (reward, is_last, is_terminal)."""
        raise NotImplementedError

    def frame(self) -> np.ndarray:
        """Return the current image: (image_size, image_size, 3), uint8."""
        raise NotImplementedError

    def extras(self) -> dict[str, np.ndarray]:
        """Return further arrays of fixed shapes, which reach the agent as obs.extras and batch.extras."""
        return {}

    def close(self) -> None:
        """Release the environment's resources."""


class Wrapper(Env):
    """Forwards to `env` every attribute and method that a subclass does not override."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.actions = env.actions
        self.renderer = env.renderer
        self.limit = env.limit
        self.repeats_itself = env.repeats_itself

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self) -> None:
        self.env.reset()

    def step(self, action: np.ndarray) -> tuple[float, bool, bool]:
        return self.env.step(action)

    def frame(self) -> np.ndarray:
        return self.env.frame()

    def extras(self) -> dict[str, np.ndarray]:
        return self.env.extras()

    def close(self) -> None:
        self.env.close()


def rescale_action(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Map `action` from [-1, 1] to [low, high], in the dimensions whose bounds are finite."""
    bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
    start = np.where(bounded, low, -1)
    stop = np.where(bounded, high, 1)
    return np.clip(start + (action + 1) / 2 * (stop - start), low, high)
