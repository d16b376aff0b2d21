"""The Trainer, exported as common.Run: it builds or resumes a run, and has the calls of a script's main loop."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import signal
import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from three_dreamers.cli import check_own_args_class
from three_dreamers.console import fail, get_first_line, ignore_broken_pipe, make_progress_bar, print_message
from three_dreamers.data import Obs
from three_dreamers.envs.vector import VectorEnv
from three_dreamers.envs.worker import start_fork_server
from three_dreamers.hardware import describe_device, get_cpu_count, select_device, select_dtype
from three_dreamers.migrations import migrate_parameter_names
from three_dreamers.ops.compile import WARMUP_CALLS
from three_dreamers.parameters import copy_model, move_to_device
from three_dreamers.rng import RngState, RngStream, derive_seed
from three_dreamers.signals import ShutdownRequested, SignalHandler, get_exit_code
from three_dreamers.training import checkpoint
from three_dreamers.training.checkpoint import Checkpoint, MakeAgent
from three_dreamers.training.checkpointer import Checkpointer
from three_dreamers.training.checks import check_deterministic_evaluation, check_storable
from three_dreamers.training.evaluation import Evaluator, Policy
from three_dreamers.training.learner import Learner
from three_dreamers.training.logger import Logger
from three_dreamers.training.memory_limits import allocate_replay, check_update_fits, get_replay_bytes
from three_dreamers.training.run_directory import RunDirectory
from three_dreamers.training.summary import print_summary
from three_dreamers.video import to_image

if TYPE_CHECKING:
    from common import Args, Replay

UPDATES_PER_EVAL_STEP = 8  # in addition to one step per iteration, so that an evaluation ends in time at any ratio
GPU_TIMING_INTERVAL = 13  # updates, since timing one synchronizes. A prime does not align with the loop's iterations


@dataclasses.dataclass
class Progress:
    step: int = 0  # environment steps
    learning_steps: int = 0  # agent steps since learning started
    updates: int = 0
    last_eval_step: int = 0  # of the latest evaluation that was started
    last_log_step: int = 0
    last_save_step: int = 0  # of the latest periodic checkpoint
    seconds: float = 0.0  # summed over all starts
    resumes: int = 0  # each gets new random streams


class Trainer:
    """Use it in a with statement. However the block ends, a checkpoint is saved, unless training has diverged."""

    is_offline = False  # whether it trains on a recording, as probes/offline.py does

    def __init__(self, args: Args, make_agent: MakeAgent, replay_class: type[Replay] | None = None) -> None:
        """make_agent is the script's Agent class, and replay_class overrides the agent's."""
        check_own_args_class(type(args), make_agent, replay_class)
        args.check()
        self.args = args
        self.start_time = time.monotonic()
        self.summary: dict[str, str] = {}  # printed at the start
        self.signals = SignalHandler()
        with contextlib.ExitStack() as self.cleanup:
            self.cleanup.enter_context(ignore_broken_pipe())
            try:
                self.directory = RunDirectory(args, self.cleanup)
                self.run_dir = self.directory.path
                saved = checkpoint.load_checkpoint(self.run_dir) if self.directory.has_checkpoint else {}
                self.load_progress(saved)
                self.build(saved, make_agent, replay_class)
                self.initialize_run_dir(saved)  # the first write, after everything that can be rejected
            except OSError as error:
                fail(f"can't set up the run in {args.run_dir or 'runs'}: {error}")
            except KeyboardInterrupt:
                raise SystemExit(get_exit_code(signal.SIGINT)) from None
            self.cleanup = self.cleanup.pop_all()

    # ---- The main loop -----------------------------------------------------------------------------------------------

    @property
    def step(self) -> int:
        """The environment step to log. The last iteration can exceed total_timesteps, and is logged at it."""
        return min(self.progress.step, self.args.total_timesteps)

    @property
    def finished(self) -> bool:
        return self.progress.last_eval_step >= self.args.total_timesteps and not self.evaluating

    @property
    def evaluating(self) -> bool:
        return any(evaluator.busy for evaluator in self.evaluators.values())

    def observe(self) -> Obs:
        """Wait for the environments' next observation, and count their steps. A reset is not a step."""
        obs = self.envs.receive()
        agent_steps = int((~obs.is_first).sum())
        self.progress.step += agent_steps * self.args.action_repeat
        if self.replay.row_count >= self.args.learning_starts_rows:
            self.progress.learning_steps += agent_steps
        if obs.is_last.any():
            mean_return = self.envs.returns[obs.is_last.numpy()].mean()
            self.log.add(self.step, {"charts/episodic_return": mean_return})
            self.bar.set_postfix_str(f"return {mean_return:.1f}", refresh=False)
        self.bar.update(self.step - self.bar.n)
        return obs

    def act(self, obs: Obs) -> Tensor:
        action = self.policy(obs)
        if not action.isfinite().all():
            self.learner.metrics.check_finite()
            fail("the agent returned a non-finite action, though its losses are finite; check its observe method")
        return action

    def updates_due(self) -> int:
        """Return the number of updates that --train-ratio requires now."""
        replayed_steps = self.progress.learning_steps * self.args.train_ratio
        return int(replayed_steps // (self.args.batch_size * self.args.batch_length)) - self.progress.updates

    def update(self) -> None:
        """Run common.Agent.update once. On CUDA this only enqueues the work, so it overlaps with the environments."""
        self.signals.check()
        if self.device.type == "cpu" and torch.get_num_threads() >= get_cpu_count():
            for envs in (self.envs, *(evaluator.envs for evaluator in self.evaluators.values())):
                envs.wait()  # a worker that takes one thread's core stalls all the threads
        updates_since_warmup = self.learner.runner.call_count - WARMUP_CALLS - 1
        if self.learner.compile and not self.learner.metrics.tags:
            self.save()  # compilation can't be interrupted cleanly
            print_message("Compiling the update: about a minute, or seconds once cached.")
            with self.signals.exit_immediately_on_signal():
                self.learner.update()
        elif updates_since_warmup < 0 or (self.device.type == "cuda" and updates_since_warmup % GPU_TIMING_INTERVAL):
            self.learner.update()
        else:
            start_time = get_synchronized_time(self.device)
            self.learner.update()
            self.update_ms.append(1000 * (get_synchronized_time(self.device) - start_time))
        self.progress.updates += 1
        if self.progress.updates % UPDATES_PER_EVAL_STEP == UPDATES_PER_EVAL_STEP // 2:
            self.advance_evaluation(Evaluator.step)

    def get_interval_boundary(self, interval: int) -> int:
        """Return the latest multiple of interval that was reached, or total_timesteps once that is reached."""
        return self.step if self.step == self.args.total_timesteps else self.step // interval * interval

    def evaluate(self) -> None:
        """Advance the evaluation in progress, and start one with the current parameters every --eval-every steps."""
        self.advance_evaluation(Evaluator.step)
        boundary = self.get_interval_boundary(self.args.eval_every)
        if boundary > self.progress.last_eval_step:
            self.advance_evaluation(Evaluator.finish)
            self.learner.metrics.check_finite()
            self.learner.change_detector.check()
            for evaluator in self.evaluators.values():
                evaluator.start(self.agent, boundary)
            self.progress.last_eval_step = boundary

    def advance_evaluation(self, advance: Callable[[Evaluator], None]) -> None:
        """Call advance on each busy evaluator. Log the scores and videos if that completes the evaluation."""
        busy = [evaluator for evaluator in self.evaluators.values() if evaluator.busy]
        for evaluator in busy:
            advance(evaluator)
        if busy and not self.evaluating:
            for tag, evaluator in self.evaluators.items():
                evaluator.log_results(self.log, tag, self.progress.last_eval_step, self.run_dir / "pictures")

    def log_and_save(self) -> None:
        progress = self.progress
        if (boundary := self.get_interval_boundary(self.args.log_every)) > progress.last_log_step:
            self.log_metrics()
            progress.last_log_step = boundary
        if self.step == self.args.total_timesteps:
            self.advance_evaluation(Evaluator.finish)
        self.log.flush(up_to=progress.last_eval_step - 1 if self.evaluating else self.step)
        if (boundary := self.get_interval_boundary(self.args.save_every)) > progress.last_save_step or self.finished:
            progress.last_save_step = boundary
            self.save()
        if not self.finished:
            self.signals.check()
        elif not progress.updates:
            print_message(f"--total-timesteps {self.step} ended before the first update, so the agent is untrained.")

    def log_metrics(self) -> None:
        now = time.monotonic()
        row = {
            "charts/SPS": (self.progress.step - self.interval_start_step) / (now - self.interval_start_time),
            "charts/updates": self.progress.updates,
            "time/seconds": now - self.start_time,
        }
        if self.update_ms:
            row["time/update_ms"] = statistics.median(self.update_ms)
        self.log.add(self.step, row | self.learner.metrics.pop_means())
        for tag, values in self.learner.metrics.histograms.items():
            self.log.add_histogram(self.step, tag, values)
        self.start_log_interval()

    def start_log_interval(self) -> None:
        self.interval_start_time = time.monotonic()
        self.interval_start_step = self.progress.step
        self.update_ms: list[float] = []

    # ---- Construction ------------------------------------------------------------------------------------------------

    def load_progress(self, saved: Checkpoint) -> None:
        """Restore the counters from saved, and check that the run can continue with these args on this machine."""
        args = self.args
        self.progress = progress = Progress(**saved.get("progress", {}))
        self.start_time -= progress.seconds
        if "recording" in self.directory.digests and not self.is_offline:
            fail(f"--run-dir {self.run_dir} is an offline run. {self.directory.format_resume_hint()}")
        if saved and checkpoint.is_finished(saved, args.total_timesteps):
            step = progress.last_eval_step
            print_message(f"{self.run_dir} is finished at {step:,} steps; a larger --total-timesteps continues it.")
            raise SystemExit(0)
        if args.total_timesteps <= progress.step and args.total_timesteps < saved["total_timesteps"]:
            fail(f"--total-timesteps {args.total_timesteps} must be above the {progress.step:,} of {self.run_dir}")
        if saved and saved["replay"]["row_count"]:
            progress.resumes += 1
        self.device = select_device(args.device)
        hardware = self.directory.history[-1]["hardware"] if saved else "cpu"
        if args.device == "auto" and self.device.type == "cpu" and not hardware.startswith("cpu"):
            fail(
                f"--run-dir {self.run_dir} was trained on {hardware}, but --device auto found no CUDA device. "
                "Pass --device cpu to resume on the CPU."
            )

    def build(self, saved: Checkpoint, make_agent: MakeAgent, replay_class: type[Replay] | None) -> None:
        """Create the environments, agent, replay, learner and evaluators, and restore them from saved."""
        args = self.args
        resumes = self.progress.resumes
        dtype = select_dtype(self.device, args.amp)
        check_update_fits(args, self.device, dtype)
        self.start_envs()
        obs = self.envs.receive()
        self.extras = {name: tuple(extra.shape[1:]) for name, extra in obs.extras.items()}

        RngState(derive_seed(args.seed, RngStream.LEARNING, resumes), self.device).swap()  # never swapped back
        agent = checkpoint.build_agent(make_agent, args, self.envs.actions, self.extras, dtype)
        self.agent = move_to_device(agent, self.device)
        check_deterministic_evaluation(agent)
        if saved:
            checkpoint.load_weights(self.agent, saved["weights"], saved.get("buffers"))
        elif args.init_from:
            loaded = checkpoint.init_from(self.agent, args.init_from, args.init_parts)
            self.summary["weights"], self.directory.digests["init_from"] = loaded

        example_policy = Policy(copy_model(agent), args.num_envs, capture=False)
        with RngState(derive_seed(args.seed, RngStream.SETUP), self.device):
            example_policy(obs)
        check_storable(agent, example_policy.state, "observe")
        replay_class = replay_class or self.agent.replay_class
        self.replay = allocate_replay(replay_class, args, self.agent, obs, example_policy.state)
        self.checkpointer = Checkpointer(self.run_dir, self.replay)
        self.learner = Learner(self.agent, self.replay, args)
        self.policy = Policy(self.agent, args.num_envs, args.capture, evaluating=False)
        for evaluator in self.evaluators.values():
            evaluator.envs.wait_until_ready()  # so that an error comes before the run directory is written
        if saved:
            self.restore(saved)

    def start_envs(self) -> None:
        """Start the training environments and the evaluators. While other processes start them, import the compiler."""
        args = self.args
        resumes = self.progress.resumes
        if not self.directory.script.is_file():  # a worker process can't import a notebook's classes
            args.workers = 0
        if args.workers != 0:
            start_fork_server()
        if args.compile:
            importlib.import_module("torch._dynamo")
        seed = derive_seed(args.seed, RngStream.TRAINING_ENVS, resumes)
        self.envs = VectorEnv(args, args.num_envs, seed, poll_callback=self.signals.check, blocking=False)
        self.register_envs("backgrounds", self.envs)
        self.evaluators = {"eval": Evaluator(args, resumes, self.envs.backgrounds, self.signals.check)}
        self.register_envs("backgrounds", self.evaluators["eval"].envs)
        if args.eval_backgrounds is not None:
            held_out = Evaluator(args.with_eval_backgrounds(), resumes, None, self.signals.check)
            self.evaluators["eval_backgrounds"] = held_out
            self.register_envs("eval_backgrounds", held_out.envs)
        if args.compile:
            importlib.import_module("three_dreamers.ops.prebuild")

    def register_envs(self, setting: str, envs: VectorEnv) -> None:
        """Close envs at the end, and check their backgrounds, which come from setting, against the earlier starts."""
        self.cleanup.callback(envs.close)
        if envs.backgrounds:
            self.summary[setting] = envs.backgrounds.summary
            self.directory.check_digest(setting, envs.backgrounds.digest)

    def initialize_run_dir(self, saved: Checkpoint) -> None:
        parameter_count = sum(param.numel() for param in self.learner.optimizer.params.values())
        machine = {
            "hardware": describe_device(self.device),
            "precision": str(self.agent.dtype).removeprefix("torch."),
            "renderer": self.envs.renderer,
        }
        self.directory.record_start(self.progress.step, machine, parameter_count)
        if self.args.uses_pixels and not (self.run_dir / "first_frame.png").exists():
            to_image(self.envs.receive().image[0] / 255).save(self.run_dir / "first_frame.png")
        self.summary["parameters"] = f"{parameter_count:,}"
        self.summary["replay"] = f"{get_replay_bytes(self.replay) / 1e9:.2f} GB on {self.replay.device}"
        self.summary["run"] = f"{self.run_dir}, resumed at step {self.step:,}" if self.step else str(self.run_dir)
        print_summary(self.args, machine, self.summary)

        self.log = Logger(self.run_dir, saved.get("log", {}), self.args.track)
        self.cleanup.callback(self.log.close)
        exit_message = f"Stopped at the last checkpoint. {self.directory.format_resume_hint()}"
        self.cleanup.enter_context(self.signals.install(exit_message))
        self.last_save_key = self.get_save_key()
        if not saved:
            self.save()
        bar = make_progress_bar(total=self.args.total_timesteps, initial=self.step, unit="step", smoothing=0.05)
        self.bar = self.cleanup.enter_context(bar)
        self.start_log_interval()

    # ---- Checkpoints and shutdown ------------------------------------------------------------------------------------

    def get_save_key(self) -> tuple[object, ...]:
        """Return a value that changes whenever there is something new to save."""
        return dataclasses.astuple(self.progress), self.replay.row_count, self.evaluating

    def save(self) -> None:
        self.learner.metrics.check_finite()
        self.learner.change_detector.check_shapes(self.learner.change_detector.take_snapshot())
        self.progress.seconds = time.monotonic() - self.start_time
        state = {
            "actions": tuple(self.agent.actions),
            "extras": self.extras,
            "weights": self.agent.state_dict(),
            "buffers": checkpoint.get_non_persistent_buffers(self.agent),
            "adjustments": self.learner.get_adjustments(),
            "settings": self.directory.settings,
            "optimizer": self.learner.optimizer.state_dict(),
            "progress": dataclasses.asdict(self.progress),
            "total_timesteps": self.args.total_timesteps,
            "evaluating": self.evaluators["eval"].agent.state_dict() if self.evaluating else None,
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state() if self.device.type == "cuda" else None,
            "log": self.log.state_dict(),
        }
        self.checkpointer.save(state)
        self.last_save_key = self.get_save_key()

    def restore(self, saved: Checkpoint) -> None:
        moment_names = [f"{moment}.{name}" for moment in ("exp_avg", "exp_avg_sq") for name in self.agent.state_dict()]
        self.learner.load_state(migrate_parameter_names(saved["optimizer"], moment_names), saved.get("adjustments", {}))
        self.checkpointer.load_replay(saved["replay"])
        self.checkpointer.delete_unlisted_files(saved["replay"])
        for evaluator in self.evaluators.values() if saved["evaluating"] else ():
            evaluator.start(self.agent, self.progress.last_eval_step, saved["evaluating"])
        torch.set_rng_state(saved["random"])
        if self.device.type == "cuda" and saved["cuda_random"] is not None:
            torch.cuda.set_rng_state(saved["cuda_random"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with self.cleanup:
            is_saved = self.save_on_exit()
        if isinstance(error, ShutdownRequested):
            raise SystemExit(error.code if is_saved else 1)
        if isinstance(error, OSError) and error.errno:  # a system error, such as a full disk, needs no traceback
            fail(f"{error}; the last checkpoint is intact. {self.directory.format_resume_hint()}")

    def save_on_exit(self) -> bool:
        """Save if anything has changed. Return whether the checkpoint is up to date."""
        try:
            if self.get_save_key() != self.last_save_key:
                if not self.learner.is_safe_to_save():
                    return False
                if self.finished:  # no later start will write the pending rows
                    self.log.flush(up_to=self.step)
                self.save()
        except Exception as error:  # it must not hide the exception that ended the run
            print_message(f"Could not save: {get_first_line(error)}. The last checkpoint is intact.")
            return False
        if not self.finished:
            print_message(f"Saved at step {self.step:,}. {self.directory.format_resume_hint()}")
        return True


def get_synchronized_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
