"""Converting the run directories of earlier formats as they are read."""

import math
from collections.abc import Collection
from typing import Any

from three_dreamers.data import Terms

FORMAT_1_SETTINGS: dict[str, Any] = dict(  # these were constants in format 1
    image_size=64, init_from=None, init_parts=[], dyn_scale=1.0, rep_scale=0.1, free_nats=1.0, horizon=15,
    discount=1 - 1 / 333, return_lambda=0.95, entropy_scale=3e-4, distraction="none",
    distractors=["videos", "camera", "colours"], dynamic=True, eval_backgrounds=None,
)  # fmt: skip
FORMAT_1_OBS_KEYS = {"the environment's render()": "render", "the environment's image observation": "first"}
FORMAT_2_PROGRESS_KEYS = {"evaluated": "last_eval_step", "logged": "last_log_step", "saved": "last_save_step"}
FORMAT_2_REPLAY_KEYS = {"oldest": "oldest_row", "rows": "row_count", "served": "online_cursor"}
FORMAT_2_MOMENTS = {"square": "exp_avg_sq", "momentum": "exp_avg"}


def migrate_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return config with the values that its format implied for the settings that it lacks."""
    config = {"env_kwargs": [], "atari_protocol": "registered"} | config
    if config["format"] == 1:
        implied = FORMAT_1_SETTINGS | {"atari_preprocessing": not config["env_id"].startswith("gym/ale_py:")}
        implied["obs_key"] = FORMAT_1_OBS_KEYS.get(config.get("renderer", ""))
        if "lattice" in config:  # TaskSense, or a variant of it
            implied |= {"focus": False, "mask_as_channel": True}
        machine = {key: config.get(key) for key in ("hardware", "precision", "renderer", "versions")}
        config = implied | config | {"history": [{"step": 0, "source": "source", "data": {}} | machine]}
    return {"eval_deterministic": False} | config


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return checkpoint with the keys of formats 1 and 2 renamed, and with the values that those lacked."""
    if checkpoint["format"] > 2:
        return checkpoint
    optimizer = {}
    for key, value in checkpoint["optimizer"].items():
        moment, dot, parameter = key.partition(".")
        optimizer[FORMAT_2_MOMENTS.get(moment, moment) + dot + parameter] = value
    progress = {FORMAT_2_PROGRESS_KEYS.get(key, key): value for key, value in checkpoint["progress"].items()}
    replay = {FORMAT_2_REPLAY_KEYS.get(key, key): value for key, value in checkpoint["replay"].items()}
    log = checkpoint["log"]
    first_unwritten_steps = [*log["pending"], progress["last_eval_step"] if checkpoint["evaluating"] else math.inf]
    log["last_step"] = min(progress["step"], min(first_unwritten_steps) - 1)
    for weights in filter(None, [checkpoint["weights"], checkpoint["evaluating"]]):
        weights.setdefault("update_count", optimizer["count"])
    return checkpoint | {"optimizer": optimizer, "progress": progress, "replay": replay}


def migrate_parameter_names(tensors: Terms, expected: Collection[str]) -> Terms:
    """Rename NormalActor's deviation layer of formats 1 and 2 to std, where expected has the new name."""
    renamed = {name: name.replace(".deviation.", ".std.") for name in tensors}
    return {renamed[name] if renamed[name] in expected else name: tensor for name, tensor in tensors.items()}
