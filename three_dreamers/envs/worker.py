"""Stepping environments, in this process or in a child process."""

import atexit
import contextlib
import math
import multiprocessing.forkserver
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import numpy as np

from three_dreamers.console import UserError, fail, print_message
from three_dreamers.data import Obs
from three_dreamers.envs.base import Env
from three_dreamers.envs.dmc import patch_gymnasium_viewer, use_gl_backend
from three_dreamers.rng import RngState
from three_dreamers.signals import STOP_SIGNALS

if TYPE_CHECKING:
    from common import Args

Wrap = Callable[[Env], Env]
Seeds = dict[int, np.random.SeedSequence]  # by environment index
Commands = dict[int, np.ndarray | None]  # by environment index: an action, or None for a reset
Step = dict[str, np.ndarray]  # one environment's row of Obs.fields(), without prev_action

START_METHOD = "spawn" if sys.platform == "darwin" else "forkserver"  # macOS's libraries do not survive a fork
PRELOADED_MODULES = ["torch", "tyro", "scipy.ndimage"]  # not this package, which may not be on the fork server's path
REPLY_TIMEOUT = 180  # seconds
PENDING_STEP_TIMEOUT = 5  # seconds that close waits for a step in progress
CLOSE_TIMEOUT = 60  # seconds


class EnvRunner:
    """Runs one environment in agent steps, with its own state of the global random generators."""

    def __init__(self, args: "Args", seed: np.random.SeedSequence, wrap: Wrap | None) -> None:
        self.rng_state = RngState(seed)
        with self.rng_state:
            self.env = wrap(args.make_env(seed)) if wrap else args.make_env(seed)
        self.uses_pixels = args.uses_pixels
        self.image_shape = (args.image_size, args.image_size, 3) if args.uses_pixels else (0, 0, 3)
        self.action_repeat = args.action_repeat
        self.episode_length = 0  # in environment steps
        self.is_last = True

    def step(self, action: np.ndarray | None) -> Step:
        """Repeat `action` (A,) and sum the rewards. Reset instead if it is None or the episode has ended."""
        with self.rng_state:
            if action is None or self.is_last:
                self.env.reset()
                self.episode_length = 0
                self.is_last = False
                return self.make_step(0.0, is_first=True, is_terminal=False)
            stride = self.action_repeat if self.env.repeats_itself else 1
            total_reward = 0.0
            for _ in range(self.action_repeat // stride):
                reward, is_last, is_terminal = self.env.step(action)
                total_reward += reward
                self.episode_length += stride
                self.is_last = bool(is_last or is_terminal or self.episode_length >= self.env.limit)
                if self.is_last:
                    break
            return self.make_step(total_reward, is_first=False, is_terminal=is_terminal)

    def make_step(self, reward: float, is_first: bool, is_terminal: bool) -> Step:
        image = np.array(self.env.frame()) if self.uses_pixels else np.zeros(self.image_shape, np.uint8)
        if image.shape != self.image_shape or image.dtype != np.uint8:
            fail(f"Env.frame must return {self.image_shape} uint8, not {image.shape} {image.dtype}")
        if not math.isfinite(np.float32(reward)):
            fail(f"Env.step returned a non-finite reward: {reward}")
        step = {
            "image": image,
            "reward": np.array(reward, np.float32),
            "is_first": np.array(is_first),
            "is_last": np.array(self.is_last),
            "is_terminal": np.array(is_terminal, bool),
        }
        for name, value in self.env.extras().items():
            extra = np.array(value)
            if extra.dtype.kind not in "biuf" or not np.isfinite(extra).all():
                fail(f"Env.extras()[{name!r}] must be an array of finite numbers")
            step[Obs.EXTRA + name] = extra.astype(np.float32) if extra.dtype == np.float64 else extra
        return step


class Worker:
    """Steps one environment per seed in this process. It replies first (actions, renderer), then {index: Step}."""

    def __init__(self, args: "Args", seeds: Seeds, wrap: Wrap | None) -> None:
        with use_gl_backend(args.uses_pixels):  # any environment may import MuJoCo
            self.runners = {index: EnvRunner(args, seed, wrap) for index, seed in seeds.items()}
        patch_gymnasium_viewer()  # a script's own Env may use it
        env = self.runners[min(seeds)].env
        self.reply: Any = env.actions, env.renderer if args.uses_pixels else "none"

    def send(self, commands: Commands) -> None:
        self.reply = {index: self.runners[index].step(commands[index]) for index in self.runners if index in commands}

    def receive(self, poll_callback: Callable[[], None] | None) -> Any:
        return self.reply

    def close(self) -> None:
        for runner in self.runners.values():
            with runner.rng_state:
                runner.env.close()


def start_fork_server() -> None:
    """Start the process from which workers are forked. It imports torch once for all of them, in the background."""
    if START_METHOD == "forkserver":
        multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
        multiprocessing.forkserver.ensure_running()


class ProcessWorker:
    """A Worker in a child process. That process and its descendants end when this one does."""

    def __init__(self, args: "Args", seeds: Seeds, wrap: Wrap | None) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=run_worker, args=(child_pipe, dict(os.environ), args, seeds, wrap))
        self.process.start()
        atexit.register(self.kill)  # if close is never called, multiprocessing would wait for the process at exit
        child_pipe.close()
        self.reply_pending = True

    def send(self, commands: Commands) -> None:
        self.reply_pending = True
        with contextlib.suppress(OSError):  # receive reports a dead process
            self.pipe.send(commands)

    def receive(self, poll_callback: Callable[[], None] | None) -> Any:
        for _ in range(REPLY_TIMEOUT):  # count polls, so that time spent suspended does not cause a timeout
            if self.pipe.poll(1):
                break
            if poll_callback:
                poll_callback()
        else:
            fail(f"an environment worker timed out after {REPLY_TIMEOUT} s; --workers 0 runs without workers")
        self.reply_pending = False
        try:
            reply = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(1)
            fail(f"an environment worker died with exit code {self.process.exitcode}; --workers 0 runs without workers")
        if isinstance(reply, UserError):
            raise reply
        return reply

    def close(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            if not self.reply_pending or self.pipe.poll(PENDING_STEP_TIMEOUT):
                if self.reply_pending:
                    self.pipe.recv()
                self.pipe.send(None)
                if not self.pipe.poll(CLOSE_TIMEOUT):
                    print_message(f"An environment was still closing after {CLOSE_TIMEOUT} s, and was killed.")
        self.kill()
        self.process.join()

    def kill(self) -> None:
        atexit.unregister(self.kill)
        with contextlib.suppress(OSError):  # the process group does not exist yet, or any more
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()


def run_worker(pipe: Connection, environ: dict[str, str], args: "Args", seeds: Seeds, wrap: Wrap | None) -> None:
    """Serve a ProcessWorker: reply to each Commands on `pipe` with steps or a UserError, and close on None."""
    os.setsid()  # a new process group, which includes the processes that the environments start
    threading.Thread(target=exit_with_parent, daemon=True).start()
    for signal_number in STOP_SIGNALS:  # the parent saves first; unlike SIG_IGN, a handler is not inherited
        signal.signal(signal_number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.environ.update({"LP_NUM_THREADS": "0"} | environ)  # one thread for software rendering

    worker = None
    commands = None
    with contextlib.suppress(EOFError, OSError):  # the parent has exited
        while True:
            try:
                if worker is None:
                    worker = Worker(args, seeds, wrap)
                elif commands is None:
                    worker.close()
                else:
                    worker.send(commands)
                reply = worker.reply
            except UserError as error:
                reply = error
            except BaseException:
                reply = UserError(f"an environment failed:\n{traceback.format_exc()}")
            sys.stdout.flush()
            pipe.send(reply)
            commands = pipe.recv()
            if worker is None:
                os._exit(1)  # skip the finalizers of a failed OpenGL context, which print tracebacks


def exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)
