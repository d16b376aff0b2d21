"""Selecting the image among a Gymnasium environment's observations, and converting it to a frame."""

import dataclasses
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from three_dreamers.console import fail

KeyPath = tuple[str | int, ...]  # the keys that lead to an array in a nested observation

RENDER_KEY = "render"  # the --obs-key that selects the environment's render()
FIRST_KEY = "first"  # the --obs-key that selects the first plain image, as runs of format 1 did
MIN_IMAGE_SIZE = 6  # a smaller array is an image only if it is uint8 or has 3 channels
MIN_FLATTENED_LENGTH = 1024  # a uint8 vector this long counts as a flattened image
BOUNDS_TOLERANCE = 0.02  # the fraction of its range by which a pixel may exceed its bounds, as after resampling
MAX_VALUE_RANGE = 2**16


def flatten_space(space: Any, key_path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Return the leaves of a `space` of nested Dicts and Tuples."""
    if not hasattr(space, "spaces"):
        return {key_path: space}
    children = space.spaces.items() if hasattr(space.spaces, "items") else enumerate(space.spaces)
    return {path: leaf for key, child in children for path, leaf in flatten_space(child, (*key_path, key)).items()}


def format_key_path(key_path: KeyPath | None) -> str:
    return RENDER_KEY if key_path is None else "/".join(map(str, key_path)) or "observation"


def is_image_space(space: Any) -> bool:
    sizes = sorted(size for size in space.shape or () if size > 1)
    if len(sizes) < 2:
        return space.dtype == np.uint8 and sum(sizes) >= MIN_FLATTENED_LENGTH
    return sizes[-2] >= MIN_IMAGE_SIZE or space.dtype == np.uint8 or (len(sizes) == 3 and 3 in sizes)


def is_plain_image_space(space: Any) -> bool:
    """Return whether `space` is one grayscale or RGB image of uint8, or has channels and values up to 1."""
    if len(space.shape) == 3 and {1, 3} & {space.shape[0], space.shape[-1]}:
        return bool(space.dtype == np.uint8 or space.high.max() == 1)
    return len(space.shape) == 2 and space.dtype == np.uint8


def select_key_path(space: Any, obs_key: str | None) -> KeyPath | None:
    """Return the path of the image in the observation `space`, or None to use render()."""
    leaves = flatten_space(space)
    images = [path for path, leaf in leaves.items() if is_image_space(leaf)]
    choices = ", ".join([*(f"{format_key_path(path)} {leaves[path].shape}" for path in images), RENDER_KEY])
    if obs_key is None:
        if len(images) > 1:
            fail(f"--env-id: several observations could be the camera; choose one with --obs-key: {choices}")
        return images[0] if images else None
    for path in leaves:
        if obs_key.strip() in (format_key_path(path), ".".join(map(str, path))):
            return path
    if obs_key.strip() == RENDER_KEY:
        return None
    for path in images:
        if obs_key == FIRST_KEY and len(path) < 2 and is_plain_image_space(leaves[path]):
            return path
    fail(f"--obs-key {obs_key} is not among the observations; choose one of {choices}")


@dataclasses.dataclass
class ImagePreprocessor:
    """Converts arrays of `shape` with values in [low, high] to frames (image_size, image_size, 3) of uint8."""

    name: str
    shape: tuple[int, ...]
    low: float
    high: float
    image_size: int

    def reject(self, problem: str) -> NoReturn:
        fail(f"--env-id: {self.name} {problem}; fix that in a Gymnasium wrapper, or choose a camera with --obs-key")

    def normalize(self, pixels: np.ndarray) -> np.ndarray:
        """Map `pixels` from [low, high] to [0, 1]."""
        return (pixels.astype(np.float32) - self.low) / (self.high - self.low)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape != self.shape:
            self.reject(f"must have shape {self.shape}, and has {pixels.shape}")
        if pixels.dtype != np.uint8 or (self.low, self.high) != (0, 255):
            values = self.normalize(pixels)
            if not (values.min() >= -BOUNDS_TOLERANCE and values.max() <= 1 + BOUNDS_TOLERANCE):  # NaN fails too
                self.reject(f"must lie in [{self.low:g}, {self.high:g}], and has {pixels.min():g} to {pixels.max():g}")
            pixels = (255 * values.clip(0, 1)).round().astype(np.uint8)
        pixels = pixels.squeeze()
        if pixels.ndim == 3 and pixels.shape[-1] != 3:  # channels first
            pixels = pixels.transpose(1, 2, 0)
        image = Image.fromarray(pixels).convert("RGB")
        return np.asarray(image.resize((self.image_size, self.image_size), Image.Resampling.BILINEAR))
