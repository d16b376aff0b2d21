"""Saving videos, upscaled and labeled, as a GIF and as a PNG grid of frames."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

Picture = Tensor | Mapping[str, Tensor]  # a video (T, height, width, 3) in [0, 1], or several by their labels

FRAME_MILLISECONDS = 50
GIF_HEIGHT = 128  # minimum frame height in pixels, reached by an integer factor
PNG_HEIGHT = 192
PNG_COLUMNS = 8
GAP = 4  # pixels between frames
TEXT_FRACTION = 0.11  # of a frame's height
HIGHLIGHT = 1.0, 0.1, 0.6  # the color of an overlay
HIGHLIGHT_OPACITY = 0.5


def overlay(frame: Tensor, weight: Tensor) -> Tensor:
    """Blend a highlight color into the grayscale of frame (..., 3), in proportion to weight (..., 1) in [0, 1]."""
    gray = frame.float().mean(-1, keepdim=True)
    return torch.lerp(gray, gray.new_tensor(HIGHLIGHT), HIGHLIGHT_OPACITY * weight.float())


def to_image(frame: Tensor, min_height: int = 1) -> Image.Image:
    """Convert frame (height, width, 3) in [0, 1], upscaled to min_height or more with nearest neighbors."""
    image = Image.fromarray((frame.float() * 255).round().byte().cpu().numpy())
    factor = math.ceil(min_height / image.height)
    return image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)


def make_image_grid(
    rows: Sequence[Sequence[Image.Image]], column_labels: Sequence[str] = (), row_labels: Sequence[str] = ()
) -> Image.Image:
    """Return the images in rows as one grid on white, with its columns and rows labeled."""
    height = max(image.height for row in rows for image in row)
    font = ImageFont.load_default(round(TEXT_FRACTION * height))
    width = max(image.width for row in rows for image in row)
    width = max([width, *(math.ceil(font.getlength(label)) for label in column_labels)])
    top = round(1.6 * TEXT_FRACTION * height) if any(column_labels) else 0
    lines = [line for label in row_labels for line in label.splitlines()]
    left = max((math.ceil(font.getlength(line)) + 4 * GAP for line in lines), default=0)
    xs = [left + column * (width + GAP) for column in range(len(rows[0]))]
    ys = [top + row * (height + GAP) for row in range(len(rows))]

    grid = Image.new("RGB", (xs[-1] + width, ys[-1] + height), "white")
    for y, row in zip(ys, rows, strict=True):
        for x, image in zip(xs, row, strict=True):
            grid.paste(image, (x + (width - image.width) // 2, y))
    draw = ImageDraw.Draw(grid)
    for x, label in zip(xs, column_labels, strict=False):
        draw.text((x + width / 2, top / 2), label, "black", font, anchor="mm")
    for y, label in zip(ys, row_labels, strict=False):
        draw.text((left - 2 * GAP, y + height / 2), label, "black", font, anchor="rm", align="right")
    return grid


def save_video(directory: Path, name: str, picture: Picture, stride: int | None = None) -> Path:
    """Write name.gif, whose path is returned, with picture's videos, and name.png, with every stride-th frame."""
    panels = {"": picture} if isinstance(picture, Tensor) else picture
    videos = [video.cpu() for video in panels.values()]
    directory.mkdir(exist_ok=True)

    steps = range(0, len(videos[0]), stride or math.ceil(len(videos[0]) / PNG_COLUMNS))[:PNG_COLUMNS]
    rows = [[to_image(video[step], PNG_HEIGHT) for step in steps] for video in videos]
    make_image_grid(rows, [f"step {step}" for step in steps], list(panels)).save(directory / f"{name}.png")

    min_height = 1 if isinstance(picture, Tensor) else GIF_HEIGHT  # a single video is long and has no label
    frames_by_step = zip(*videos, strict=True)
    grids = (
        make_image_grid([[to_image(frame, min_height) for frame in frames]], list(panels)) for frames in frames_by_step
    )
    first, *rest = (grid.quantize(method=Image.Quantize.FASTOCTREE) for grid in grids)
    path = directory / f"{name}.gif"
    first.save(path, save_all=True, append_images=rest, duration=FRAME_MILLISECONDS, loop=0, optimize=False)
    return path
