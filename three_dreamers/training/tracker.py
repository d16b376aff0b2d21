"""--track: sending a run's logs to Weights & Biases."""

from pathlib import Path
from typing import Any

import wandb
from torch import Tensor

from three_dreamers.config import read_config


class Tracker:
    """Logs against global_step, as CleanRL does. Every start with the same run_id continues one W&B run."""

    def __init__(self, run_dir: Path, run_id: str) -> None:
        config = read_config(run_dir)
        self.run = wandb.init(
            project=config["wandb_project_name"],
            entity=config["wandb_entity"],
            id=run_id,
            resume="allow",
            name=run_dir.resolve().name,
            dir=run_dir,
            config=config,
            allow_val_change=True,
        )
        self.run.define_metric("*", step_metric="global_step")

    def add(self, step: int, values: dict[str, Any]) -> None:
        self.run.log({"global_step": step, **values})

    def add_histogram(self, step: int, tag: str, values: Tensor) -> None:
        self.add(step, {tag: wandb.Histogram(values.flatten().tolist())})

    def add_gif(self, step: int, tag: str, path: Path) -> None:
        self.add(step, {tag: wandb.Video(str(path), format="gif")})

    def close(self) -> None:
        self.run.finish()
