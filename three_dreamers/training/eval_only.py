"""--eval-only: evaluating a checkpoint, and saving its score with the settings and the code that produced it."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

from three_dreamers.args import NAMED_BACKGROUNDS
from three_dreamers.cli import DISTRACTION_SETTINGS, get_script_path
from three_dreamers.config import Config, read_config, to_json
from three_dreamers.console import ignore_broken_pipe, print_message
from three_dreamers.files import atomic_write, hash_contents
from three_dreamers.hardware import select_device
from three_dreamers.parameters import move_to_device
from three_dreamers.training import source
from three_dreamers.training.checkpoint import MakeAgent, get_saved_step, load_agent, load_checkpoint
from three_dreamers.training.checks import check_deterministic_evaluation
from three_dreamers.training.evaluation import Evaluator

if TYPE_CHECKING:
    from common import Agent, Args

RECORDED_SETTINGS = (*DISTRACTION_SETTINGS, "seed", "eval_episodes", "eval_deterministic")


@ignore_broken_pipe()
def watch(args: Args, make_agent: MakeAgent) -> None:
    """--eval-only: evaluate the checkpoint in args.run_dir, and save its score and videos to eval/."""
    assert args.run_dir
    checkpoint = load_checkpoint(args.run_dir)
    agent = move_to_device(load_agent(checkpoint, make_agent, args), select_device(args.device))
    check_deterministic_evaluation(agent)
    step = get_saved_step(checkpoint)
    updates = checkpoint["progress"]["updates"]
    print_message(f"evaluating the checkpoint of step {step:,}, after {updates:,} updates")

    config = read_config(args.run_dir)
    script_sources = source.collect_sources(get_script_path(type(args)))
    sources = script_sources | source.collect_imports(filter(None, [args.env_module]))
    metadata = {"step": step, "updates": updates, "code": source.hash_sources(script_sources)}
    metadata["source"] = config["history"][-1]["source"]
    if source.hash_sources(sources) != source.hash_sources(source.read_sources(args.run_dir / metadata["source"])):
        metadata["source"] = f"eval/source-{source.hash_sources(sources)[:6]}"
        with contextlib.suppress(OSError):  # saving the score reports a read-only run
            source.write_sources(args.run_dir / metadata["source"], sources)
    operational = {name: to_json(getattr(args, name)) for name in sorted(args.get_operational_flags())}
    metadata["operational"] = {name: value for name, value in operational.items() if value != config.get(name)}

    evaluate_and_save(args, agent, metadata, args.run_dir / "eval")
    if args.eval_backgrounds:
        evaluate_and_save(args.with_eval_backgrounds(), agent, metadata, args.run_dir / "eval")


def evaluate_and_save(args: Args, agent: Agent, metadata: Config, directory: Path) -> None:
    evaluator = Evaluator(args)
    with contextlib.closing(evaluator.envs):
        if backgrounds := evaluator.envs.backgrounds:
            print_message(f"backgrounds: {backgrounds.summary}")
        evaluator.start(agent, metadata["step"])
        evaluator.finish()
    mean, std = evaluator.compute_score()
    print_message(f"return {mean:.1f} ± {std:.1f} (sample standard deviation) over {len(evaluator.returns)} episodes")
    score = metadata | {"return": mean, "return_std": std, "returns": evaluator.returns}
    score["settings"] = {key: to_json(getattr(args, key)) for key in RECORDED_SETTINGS}
    score["data"] = {"backgrounds": backgrounds.digest} if backgrounds else {}

    name = format_score_name(args, score)
    score_path = directory / f"score-{name}.json"
    try:
        directory.mkdir(exist_ok=True)
        with atomic_write(score_path) as file:
            file.write(json.dumps(score, indent=2).encode())
        print_message("\n".join(map(str, [score_path, *evaluator.save_videos(directory, name).values()])))
    except OSError as error:
        print_message(f"The score and videos are not saved, as {directory} can't be written: {error.strerror}")


def format_score_name(args: Args, score: Config) -> str:
    """Return a name that includes everything that affects score, so that no score overwrites another."""
    fields = [str(score["step"]), f"seed{args.seed}", f"{args.eval_episodes}episodes"]
    fields.append(Path(args.backgrounds).name.replace(":", "-"))
    if args.backgrounds not in NAMED_BACKGROUNDS:
        fields.append(score["data"]["backgrounds"][:6])
    if args.distraction != "none":
        fields += [args.distraction, "dynamic" if args.dynamic else "static", *args.distractors]
    if args.render_quality == "low":
        fields.append("low")
    if args.eval_deterministic:
        fields.append("deterministic")
    if score["operational"]:
        fields.append("flags" + hash_contents([json.dumps(score["operational"]).encode()])[:6])
    if score["source"].startswith("eval/"):
        fields.append(Path(score["source"]).name.replace("-", ""))
    return "-".join(fields)
