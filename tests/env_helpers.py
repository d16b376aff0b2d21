"""Opening and stepping environments, and writing background images, in tests."""

import contextlib

import torch
from PIL import Image

import common
from three_dreamers.rng import RngStream, derive_seed


def open_envs(env_id, count=1, stream=(RngStream.TRAINING_ENVS, 0), **settings):
    args = common.Args(env_id=env_id, **{"workers": 0, "render_quality": "low", "action_repeat": 1} | settings)
    return contextlib.closing(common.Envs(args, count, derive_seed(args.seed, *stream)))


def get_inner_env(envs, index=0):
    return envs.workers[0].runners[index].env


def roll_out(envs, step_count, action=0.0):
    rows = []
    for _ in range(step_count):
        rows.append(envs.receive())
        envs.send(torch.zeros(envs.count, envs.actions.width) + action)
    return common.Obs.stack(rows)


def save_image(path, color=(200, 0, 0), mode="RGB", size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, color).save(path)


def make_davis_tree(parent):
    """Write three videos of two frames with their label maps, and a training split of two. Return the tree's root."""
    root = parent / "data" / "DAVIS"
    for video in ("bear", "bus", "held-out"):
        for frame in ("00001", "00000"):
            save_image(root / "JPEGImages/480p" / video / f"{frame}.jpg")
            save_image(root / "Annotations/480p" / video / f"{frame}.png")
    (root / "ImageSets/2017").mkdir(parents=True)
    (root / "ImageSets/2017/train.txt").write_bytes(b"\xef\xbb\xbfbus\r\nbear\r\n\r\n")
    return root
