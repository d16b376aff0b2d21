"""Background images: found or downloaded, decoded once, and shared between worker processes."""

import ctypes
import dataclasses
import hashlib
import http.client
import itertools
import mimetypes
import multiprocessing
import os
import re
import urllib.request
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from three_dreamers.args import LEVELS, VALIDATION_SUFFIX, RunArgs
from three_dreamers.console import fail, make_progress_bar
from three_dreamers.files import hash_contents, lock_file
from three_dreamers.hardware import get_cpu_count

BACKGROUND_SIZE = 160  # pixels; the camera sees 41% of a skybox face, so this just fills a 64-pixel frame
IMAGE_BYTES = BACKGROUND_SIZE * BACKGROUND_SIZE * 3
MAX_BACKGROUNDS = 10_000  # 0.8 GB; DAVIS's training split has 4,209
SYNTHETIC_COUNT = 4000
DAVIS_URL = "https://data.vision.ee.ethz.ch/csergi/share/davis/DAVIS-2017-trainval-480p.zip"
DAVIS_SHA256 = "e3d0b5b77c3d031b000a19e0e25e3e2cac65d183755601bc2cf066df1a2aa492"
DAVIS_BYTES = 832_766_765

type SharedBytes = ctypes.Array[ctypes.c_uint8]  # in memory that worker processes share


@dataclasses.dataclass
class Backgrounds:
    memory: SharedBytes
    digest: str  # of the files' contents, independent of their paths
    summary: str
    level: str | None = None  # the --distraction level whose videos these are
    videos: list[range] = dataclasses.field(default_factory=list)  # with a level, each video's image indices
    is_generated: SharedBytes | None = None  # one flag per image, if they are synthetic

    @property
    def images(self) -> np.ndarray:
        return np.asarray(self.memory).reshape(-1, BACKGROUND_SIZE, BACKGROUND_SIZE, 3)

    def get_image(self, index: int) -> np.ndarray:
        """Return images[index]. A synthetic image is generated at its first use, so that a run starts at once."""
        if self.is_generated is not None and not self.is_generated[index]:
            self.images[index] = make_synthetic_image(index)
            self.is_generated[index] = True
        return self.images[index]


class LoadedSource(str):
    """A --backgrounds value that carries its images through Args.make_env(seed), and through dataclasses.replace."""

    backgrounds: Backgrounds


def load_backgrounds(args: RunArgs) -> Backgrounds | None:
    level = args.distraction if args.uses_distractor("videos") else None
    if isinstance(args.backgrounds, LoadedSource) and args.backgrounds.backgrounds.level == level:
        return args.backgrounds.backgrounds
    if args.backgrounds == "synthetic":
        memory = multiprocessing.RawArray(ctypes.c_uint8, SYNTHETIC_COUNT * IMAGE_BYTES)
        is_generated = multiprocessing.RawArray(ctypes.c_uint8, SYNTHETIC_COUNT)
        return Backgrounds(memory, "synthetic", f"{SYNTHETIC_COUNT:,} synthetic images", is_generated=is_generated)
    return None if args.backgrounds == "none" else load_directory(args.backgrounds, level)


def load_directory(source: str, level: str | None) -> Backgrounds:
    """Decode the images of `source`, or only those of `level`'s videos. The images in one directory are one video."""
    name = source.removesuffix(VALIDATION_SUFFIX)
    files = find_images(fetch_davis() if name == "davis" else Path(name), "train" if name == source else "val")
    if not files:
        fail(f"--backgrounds: found no images in {source}")
    videos: dict[Path, list[Path]] = {}
    for file in files:
        videos.setdefault(file.parent, []).append(file)
    summary = f"{len(files):,} frames in {len(videos):,} videos"

    ranges = []
    if level:
        video_count = LEVELS[level].videos or len(videos)
        if len(videos) < video_count:
            fail(f"--distraction {level} plays {video_count} videos (directories), and {source} has {len(videos)}")
        files = []
        for video in itertools.islice(videos.values(), video_count):
            ranges.append(range(len(files), len(files) + len(video)))
            files += video
        if len(files) > MAX_BACKGROUNDS:
            fail(f"--distraction {level} would play {len(files):,} frames; the limit is {MAX_BACKGROUNDS:,}")
        summary += f"; {level} plays {video_count:,} of them, with {len(files):,} frames"
    elif len(files) > MAX_BACKGROUNDS:
        files = [files[index * len(files) // MAX_BACKGROUNDS] for index in range(MAX_BACKGROUNDS)]
        summary += f"; using {MAX_BACKGROUNDS:,}, evenly spaced by name"

    memory = multiprocessing.RawArray(ctypes.c_uint8, len(files) * IMAGE_BYTES)
    with ThreadPoolExecutor(get_cpu_count()) as pool:  # Pillow and hashlib release the GIL
        digest = pool.submit(hash_contents, map(Path.read_bytes, files))
        rows = make_progress_bar(np.asarray(memory).reshape(-1, IMAGE_BYTES), desc="backgrounds", leave=False, delay=5)
        for row, image in zip(rows, pool.map(read_image, files), strict=True):
            row[:] = np.asarray(image).ravel()
    return Backgrounds(memory, digest.result(), summary, level, ranges)


def find_images(path: Path, split: str = "train") -> list[Path]:
    """Return every image at or below `path`. In a DAVIS tree, return only the frames of `split`."""
    files = list(walk_files(path, split, set()))
    if split != "train":
        for video in sorted({file.parent for file in files}):
            if video.name not in (read_split(video.parent, split) or ()):
                fail(f"--backgrounds {path}:{split} needs DAVIS's ImageSets/2017/{split}.txt, and none lists {video}")
    formats = Image.registered_extensions()
    images = []
    for file in files:
        if Image.MIME.get(formats.get(file.suffix.lower(), ""), "").startswith("image/"):
            images.append(file)
        elif mimetypes.types_map.get(file.suffix.lower(), "").startswith(("image/", "video/")):
            fail(f"--backgrounds: can't read {file}; replace it with JPEG or PNG files (ffmpeg -i VIDEO DIR/%05d.jpg)")
    return images


def read_split(directory: Path, split: str) -> list[str] | None:
    """Return the video names in `split` if `directory` is like DAVIS/JPEGImages/480p and has a split file."""
    split_file = directory.parent.parent / f"ImageSets/2017/{split}.txt"
    is_davis = directory.parent.name == "JPEGImages" and split_file.exists()
    return sorted(split_file.read_text("utf-8-sig").split()) if is_davis else None


def get_natural_sort_key(path: Path) -> tuple[list[int | str], str]:
    tokens = re.split(r"(\d+)", path.stem)  # so that 2.jpg precedes 10.jpg
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], path.name


def walk_files(path: Path, split: str, visited: set[tuple[int, int]]) -> Iterator[Path]:
    """Yield each file that is not hidden once, sorted by name, following symbolic links."""
    if path.exists():  # read_image reports a dangling link
        status = path.stat()
        if (status.st_dev, status.st_ino) in visited:
            return
        visited.add((status.st_dev, status.st_ino))
    if not path.is_dir():
        yield path
        return
    names = read_split(path, split)
    if (path / "JPEGImages").is_dir():  # its sibling directories hold label maps
        names = ["JPEGImages"]
    elif names is None:
        names = [child.name for child in sorted(path.iterdir(), key=get_natural_sort_key) if child.name[0] != "."]
    elif missing := [name for name in names if not any((path / name).glob("[!.]*"))]:
        fail(f"--backgrounds: {path} has {len(missing)} {split} videos with no frames, such as {missing[0]}")
    for name in names:
        yield from walk_files(path / name, split, visited)


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as original:
            original.draft("RGB", (BACKGROUND_SIZE, BACKGROUND_SIZE))
            image = ImageOps.exif_transpose(original)
        if image.mode.startswith("I;16") or (image.mode == "I" and original.format in ("PPM", "PNG")):
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))  # convert would clip to 255
        elif image.mode in ("I", "F"):
            values = np.asarray(image)
            if image.mode == "I" or not (values.min() >= 0 and values.max() <= 1):
                raise ValueError("its value range is unknown; save it with 8 or 16 bits, or as floats in [0, 1]")
            image = Image.fromarray((255 * values).round().astype(np.uint8))
        return image.convert("RGB").resize((BACKGROUND_SIZE, BACKGROUND_SIZE))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        fail(f"--backgrounds: can't read {path} ({error})")


def make_synthetic_image(seed: int) -> Image.Image:
    """Sample the dead leaves model: overlapping shapes with power-law sizes have the spectrum of photographs."""
    rng = np.random.default_rng(seed)
    shape_count, corner_count, hue_count = 300, 5, 6
    palette = rng.uniform(30, 225, (hue_count, 1)) + rng.normal(0, 32, (hue_count, 3))
    colors = palette[rng.integers(hue_count, size=shape_count)] + rng.normal(0, 20, (shape_count, 1))
    fills = [tuple(color) for color in colors.clip(0, 255).astype(int).tolist()]
    radii = np.sort(np.minimum(3 / rng.random(shape_count) ** 0.7, BACKGROUND_SIZE / 2))[::-1]  # largest first
    centers = rng.uniform(0, BACKGROUND_SIZE, (shape_count, 1, 2))
    polygons = centers + radii[:, None, None] * rng.normal(0, 1, (shape_count, corner_count, 2))
    image = Image.new("RGB", (BACKGROUND_SIZE, BACKGROUND_SIZE), fills[-1])
    draw = ImageDraw.Draw(image)
    for polygon, fill in zip(polygons.reshape(shape_count, -1).tolist(), fills, strict=True):
        draw.polygon(polygon, fill)
    noise = Image.fromarray(rng.integers(256, size=(64, 64), dtype=np.uint8)).resize(image.size)
    return Image.blend(image, noise.convert("RGB"), 0.15)


def fetch_davis() -> Path:
    """Return the cached DAVIS 2017 tree (Pont-Tuset et al., CC BY-NC 4.0). One process downloads it; others wait."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "three-dreamers"
    archive = cache / "davis.zip"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with open(cache / "lock", "w") as lock:
            lock_file(lock, wait=True)
            if not (cache / "DAVIS").exists():
                download_davis(archive)
                with zipfile.ZipFile(archive) as zipped:
                    names = [name for name in zipped.namelist() if "Annotations" not in name]
                    zipped.extractall(cache / "partial", names)
                (cache / "partial" / "DAVIS").rename(cache / "DAVIS")
                archive.unlink()
    except OSError as error:
        fail(f"--backgrounds davis: can't get {DAVIS_URL}: {error}; run again, or unzip a copy and pass its path")
    return cache / "DAVIS"


def download_davis(archive: Path) -> None:
    """Append to `archive` until it is complete, reconnecting as long as each connection adds bytes. Then verify it."""
    bar_options = dict(desc="DAVIS (CC BY-NC 4.0)", total=DAVIS_BYTES, unit="B", unit_scale=True, leave=False)
    with open(archive, "ab") as file, make_progress_bar(None, initial=file.tell(), **bar_options) as bar:
        while (offset := file.tell()) < DAVIS_BYTES:
            cause = "the connection closed"
            try:
                for chunk in stream_davis(offset):
                    bar.update(file.write(chunk))
            except (OSError, http.client.HTTPException) as error:
                cause = f"{type(error).__name__}: {error}"
            if file.tell() == offset:
                raise OSError(f"stopped at byte {offset:,} of {DAVIS_BYTES:,}, where it will resume ({cause})")
    with open(archive, "rb") as complete:
        if hashlib.file_digest(complete, "sha256").hexdigest() != DAVIS_SHA256:
            archive.unlink()
            raise OSError("the complete file had the wrong SHA-256 checksum, and was deleted")


def stream_davis(offset: int) -> Iterator[bytes]:
    """Yield the archive from byte `offset` on, whether or not the server supports range requests."""
    request = urllib.request.Request(DAVIS_URL, headers={"Range": f"bytes={offset}-"})
    with urllib.request.urlopen(request, timeout=60) as response:
        position = offset if response.status == http.client.PARTIAL_CONTENT else 0
        if response.length not in (None, DAVIS_BYTES - position):
            raise OSError(f"the server offers a file of {position + response.length:,} bytes")
        while chunk := response.read1(2**20):
            yield chunk[max(offset - position, 0) :]
            position += len(chunk)
