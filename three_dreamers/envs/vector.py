"""A batch of environments, divided among workers and stepped together."""

import contextlib
import copy
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from three_dreamers.data import Obs, reset
from three_dreamers.envs.backgrounds import Backgrounds, LoadedSource, load_backgrounds
from three_dreamers.envs.suites import require_dm_control
from three_dreamers.envs.worker import Commands, ProcessWorker, Step, Worker, Wrap, start_fork_server
from three_dreamers.hardware import get_cpu_count
from three_dreamers.rng import RngStream, derive_seed

if TYPE_CHECKING:
    from common import Args


class VectorEnv:
    """N = `count` environments. `send` starts a step and returns at once; `receive` waits for it.

    The first step, and each step after an episode's last, is a reset, which ignores its action. The default `seed` is
    one that training does not use. `wrap` adds a Wrapper to each environment. `backgrounds` are loaded if not given.
    `poll_callback` is called once a second while waiting for a worker process. Without `blocking`, the first
    `wait` or `receive` waits for the environments to be created, and `actions` and `renderer` exist from then on.
    """

    def __init__(
        self,
        args: "Args",
        count: int = 1,
        seed: np.random.SeedSequence | None = None,
        wrap: Wrap | None = None,
        backgrounds: Backgrounds | None = None,
        poll_callback: Callable[[], None] | None = None,
        blocking: bool = True,
    ) -> None:
        require_dm_control()  # before any download; every run records its version
        args.check_pixels()
        process_count = min(count, get_cpu_count() if args.workers is None else args.workers)
        if process_count:
            start_fork_server()
        elif args.uses_pixels:
            with contextlib.suppress(ImportError):  # torch imports triton later, which crashes after Mesa's LLVM loads
                importlib.import_module("triton")
        self.count = count
        self.backgrounds = backgrounds or load_backgrounds(args)
        self.poll_callback = poll_callback
        self.latest_steps: dict[int, Step] = {}  # by environment index
        self.returns = np.zeros(count)  # of each environment's current episode
        self.is_ready = False
        self.stepping = False
        self.workers: list[Worker | ProcessWorker] = []

        if self.backgrounds:
            args = copy.copy(args)
            args.backgrounds = source = LoadedSource(args.backgrounds)
            source.backgrounds = self.backgrounds
        seeds = (seed or derive_seed(args.seed, RngStream.PROBE_ENVS)).spawn(count)
        worker_class = ProcessWorker if process_count else Worker
        try:
            for indices in np.array_split(np.arange(count), max(1, process_count)):
                self.workers.append(worker_class(args, {index: seeds[index] for index in indices.tolist()}, wrap))
            if blocking:
                self.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def wait_until_ready(self) -> None:
        """Block until the workers have created their environments, and start the first reset."""
        if not self.is_ready:
            descriptions = [worker.receive(self.poll_callback) for worker in self.workers]
            self.is_ready = True
            self.actions, self.renderer = descriptions[0]
            self.action = torch.zeros(self.count, self.actions.width)  # the latest that was sent
            self.restart()

    def send(self, action: Tensor, active: Sequence[bool] | None = None) -> None:
        """Start a step with `action` (N, A). An environment whose entry in `active` is False does not step."""
        self.action = action
        clipped = action.clamp(-1, 1).numpy()
        self.send_commands({index: clipped[index] for index in range(self.count) if active is None or active[index]})

    def restart(self) -> None:
        """Start a reset of every environment."""
        self.send_commands(dict.fromkeys(range(self.count)))

    def send_commands(self, commands: Commands) -> None:
        self.wait()
        for worker in self.workers:
            worker.send(commands)
        self.stepping = True

    def wait(self) -> None:
        """Block until the step in progress, if any, is complete."""
        self.wait_until_ready()
        if not self.stepping:
            return
        for worker in self.workers:
            for index, step in worker.receive(self.poll_callback).items():
                self.latest_steps[index] = step
                self.returns[index] = 0 if step["is_first"] else self.returns[index] + step["reward"]
        self.stepping = False

    def receive(self) -> Obs:
        """Return the latest step of every environment, with fields of shape (N, ...)."""
        self.wait()
        steps = [self.latest_steps[index] for index in range(self.count)]
        fields = {name: torch.from_numpy(np.stack([step[name] for step in steps])) for name in steps[0]}
        return Obs.from_fields(fields | {"prev_action": reset(self.action, fields["is_first"])})

    def close(self) -> None:
        while self.workers:
            self.workers.pop().close()
