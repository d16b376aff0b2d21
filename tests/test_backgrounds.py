import contextlib
import dataclasses
import hashlib
import http.server
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import common
import dreamerv3
from env_helpers import get_inner_env, make_davis_tree, open_envs, roll_out, save_image
from helpers import run_main
from three_dreamers.console import UserError, make_progress_bar
from three_dreamers.envs import backgrounds
from three_dreamers.envs.backgrounds import find_images, make_synthetic_image


def load_colors(directory):
    return backgrounds.load_directory(str(directory), None).images[:, 0, 0].tolist()


@pytest.fixture
def davis(tmp_path):
    return make_davis_tree(tmp_path)


@pytest.mark.parametrize("subdirectory", ["../..", "..", ".", "JPEGImages", "JPEGImages/480p"])
def test_davis_tree_is_found_from_any_directory(davis, subdirectory):
    def list_frames():
        return [f"{path.parent.name}/{path.name}" for path in find_images((davis / subdirectory).resolve())]

    assert list_frames() == ["bear/00000.jpg", "bear/00001.jpg", "bus/00000.jpg", "bus/00001.jpg"]
    shutil.rmtree(davis / "ImageSets")
    assert len(list_frames()) == 6
    assert all(name.endswith(".jpg") for name in list_frames())


def test_single_video_and_incomplete_tree(davis):
    assert len(find_images(davis / "JPEGImages/480p/held-out")) == 2
    shutil.rmtree(davis / "JPEGImages/480p/bus")
    with pytest.raises(UserError, match="no frames, such as bus"):
        find_images(davis)


def test_directory_with_mixed_formats_and_hidden_files(tmp_path, monkeypatch):
    directory = tmp_path / "mes photos d'été"
    save_image(directory / "A.PNG", (1, 2, 3), size=(3000, 20))
    save_image(directory / "b c" / "deep" / "gray.JPEG", 90, "L")
    save_image(directory / "c.png", (4, 5, 6, 128), "RGBA")
    save_image(directory / "d.bmp", (7, 8, 9), size=(1, 1))
    save_image(directory / "d16.png", 257 * 100, "I;16")
    save_image(directory / ".thumbnails" / "e.png")
    for name in (".DS_Store", "._A.PNG", "notes.txt"):
        (directory / name).write_text("not an image")
    monkeypatch.setenv("HOME", str(tmp_path))
    args = common.parse(dreamerv3.Args, ["--backgrounds", "~/mes photos d'été/"])
    assert load_colors(args.backgrounds) == [[1, 2, 3], [90, 90, 90], [4, 5, 6], [7, 8, 9], [100, 100, 100]]
    (directory / "cut.jpg").write_bytes((directory / "b c/deep/gray.JPEG").read_bytes()[:-20])
    with pytest.raises(UserError, match="cut.jpg"):
        load_colors(directory)


def test_large_directory_is_subsampled_evenly(tmp_path, monkeypatch):
    for index in range(12):
        save_image(tmp_path / f"{index:02}.png", (index, 0, 0))
    monkeypatch.setattr(backgrounds, "MAX_BACKGROUNDS", 4)
    assert [red for red, _, _ in load_colors(tmp_path)] == [0, 3, 6, 9]


@pytest.mark.parametrize("name", ["", "missing"])
def test_missing_images_are_an_error(tmp_path, name):
    with pytest.raises(UserError, match="found no images"):
        open_envs("cheetah_run", backgrounds=str(tmp_path / name))


@pytest.fixture
def rgb_backgrounds(tmp_path):
    for index, color in enumerate(np.eye(3, dtype=int) * 255):
        save_image(tmp_path / f"{index}.png", tuple(color))
    return str(tmp_path)


@pytest.mark.slow
def test_each_step_samples_seeded_background_without_changing_task(rgb_backgrounds):
    runs = []
    for settings in ({"backgrounds": rgb_backgrounds}, {"backgrounds": rgb_backgrounds, "workers": 2}, {}):
        with open_envs("cheetah_run", 2, **settings) as envs:
            runs.append(roll_out(envs, 40, 0.5))
    channels = runs[0].image[:, :, 0, 0].argmax(-1)
    assert torch.equal(runs[0].image, runs[1].image)
    assert torch.equal(runs[0].reward, runs[2].reward)
    assert channels.unique().tolist() == [0, 1, 2]
    assert 0.5 < (channels[1:] != channels[:-1]).float().mean() < 0.85
    assert not torch.equal(channels[:, 0], channels[:, 1])
    assert runs[0].image[:, :, 0, 0].amax(-1).min() > 240


@pytest.mark.parametrize("env_id, alpha", [("reacher_easy", 0), ("cartpole_swingup", 0.3), ("hopper_hop", 1)])
def test_floor_alpha_by_domain(env_id, alpha, rgb_backgrounds):
    with open_envs(env_id, backgrounds=rgb_backgrounds) as envs:
        assert get_inner_env(envs).physics.named.model.mat_rgba["grid", "a"] == pytest.approx(alpha)


@pytest.mark.parametrize("env_id", ["fish_swim", "point_mass_easy", "swimmer_swimmer6"])
def test_camera_without_skybox_is_an_error(env_id, rgb_backgrounds):
    with pytest.raises(UserError, match="does not show the skybox"):
        open_envs(env_id, backgrounds=rgb_backgrounds)


def test_synthetic_images_are_deterministic_varied_and_spatially_correlated():
    first, again, other = (np.asarray(make_synthetic_image(seed), float) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert np.abs(first - other).mean() > 20
    assert 0.5 < np.corrcoef(first[1:].ravel(), first[:-1].ravel())[0, 1] < 0.99


class DavisHandler(http.server.BaseHTTPRequestHandler):
    """Serves server.archive. Each request takes its fault from the list server.faults, while that has any."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        fault = self.server.faults.pop(0) if self.server.faults else ""
        offset = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        self.server.offsets.append(offset)
        if fault == "unavailable":
            return self.send_error(503)
        body = self.server.archive if "no range" in fault else self.server.archive[offset:]
        body = b"<html>Sign in</html>" if fault == "login page" else body
        self.send_response(206 if offset and "no range" not in fault else 200)
        if "chunked" in fault:
            self.send_header("Transfer-Encoding", "chunked")
        elif "no length" not in fault:
            self.send_header("Content-Length", len(body))
        self.end_headers()
        if "chunked" in fault:
            self.wfile.write(b"%x\r\n" % len(body))
        self.wfile.write(body[: len(body) * 9 // 10] if "cut" in fault else body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(davis, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), DavisHandler) as server:
        server.archive = Path(shutil.make_archive(str(tmp_path / "davis"), "zip", davis.parent)).read_bytes()
        server.faults, server.offsets = [], []
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(backgrounds, "DAVIS_URL", f"http://127.0.0.1:{server.server_port}/davis.zip")
        monkeypatch.setattr(backgrounds, "DAVIS_BYTES", len(server.archive))
        monkeypatch.setattr(backgrounds, "DAVIS_SHA256", hashlib.sha256(server.archive).hexdigest())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_davis_is_verified_and_downloaded_once(server, tmp_path):
    archive, server.archive = server.archive, server.archive[::-1]
    with pytest.raises(UserError, match="wrong SHA-256"):
        backgrounds.fetch_davis()
    assert [path.name for path in (tmp_path / "cache/three-dreamers").iterdir()] == ["lock"]
    server.archive = archive
    with ThreadPoolExecutor(4) as pool:
        assert [len(frames) for frames in pool.map(load_colors, ["davis"] * 4)] == [4] * 4
    assert server.offsets == [0, 0]
    assert not (tmp_path / "cache/three-dreamers/davis.zip").exists()


@pytest.mark.parametrize("faults", [["cut"], ["cut, chunked"], ["cut, no length"], ["cut", "no range"]])
def test_interrupted_davis_download_resumes_within_the_run(faults, server):
    server.faults = list(faults)
    assert len(load_colors("davis")) == 4
    assert server.offsets == [0, len(server.archive) * 9 // 10]


@pytest.mark.parametrize(
    "fault, cause",
    [
        ("unavailable", "HTTP Error 503"),
        ("login page", "offers a file of"),
        ("cut, no range", "the connection closed"),
        ("cut, no range, chunked", "IncompleteRead"),
    ],
)
def test_stalled_davis_download_names_the_cause_and_resumes_in_the_next_run(fault, cause, server):
    server.faults = ["cut", fault]
    offset = len(server.archive) * 9 // 10
    with pytest.raises(UserError, match=f"stopped at byte {offset:,} .*{cause}"):
        backgrounds.fetch_davis()
    assert len(load_colors("davis")) == 4
    assert server.offsets == [0, offset, offset]


def test_synthetic_images_are_generated_at_first_use():
    loaded = backgrounds.load_backgrounds(common.Args(backgrounds="synthetic"))
    assert not any(loaded.is_generated)
    assert np.array_equal(loaded.get_image(7), make_synthetic_image(7))
    assert np.flatnonzero(loaded.is_generated).tolist() == [7]


@pytest.mark.parametrize(
    "name, value",
    [("a.pgm", np.uint16(100 * 257)), ("a.tif", np.array(100 * 257, ">u2")), ("a.tif", np.float32(100 / 255))],
)
def test_high_bit_depth_grayscale_is_rescaled(name, value, tmp_path):
    Image.fromarray(np.full((4, 4), value, value.dtype)).save(tmp_path / name)
    assert load_colors(tmp_path) == [[100, 100, 100]]


@pytest.mark.parametrize("value", [np.float32(100), np.float32("nan"), np.int32(100)])
def test_grayscale_of_unknown_range_is_rejected(value, tmp_path):
    Image.fromarray(np.full((4, 4), value)).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match="a.tif .*value range is unknown"):
        load_colors(tmp_path)


def test_video_files_are_rejected_and_frames_are_counted(tmp_path):
    for name in ("thumbnail.jpg", "bus/0.png", "bus/1.png"):
        save_image(tmp_path / name)
    assert backgrounds.load_directory(str(tmp_path), None).summary == "3 frames in 2 videos"
    (tmp_path / "holiday.MP4").write_bytes(b"")
    with pytest.raises(UserError, match="holiday.MP4"):
        load_colors(tmp_path)


def test_symlink_cycles_yield_each_image_once(tmp_path):
    save_image(tmp_path / "a/0.png")
    save_image(tmp_path / "b/0.png")
    for name, target in {"a/up": "..", "b/across": "../a", "b/1.png": "0.png"}.items():
        (tmp_path / name).symlink_to(target)
    assert len(find_images(tmp_path)) == 2


@pytest.mark.slow
def test_run_resumes_with_moved_images_and_rejects_changed_images(tmp_path, capsys):
    save_image(tmp_path / "train/videos/0.png")
    save_image(tmp_path / "val/videos/0.png", (0, 0, 200))
    run = ["--run-dir", tmp_path / "run"]
    flags = "--preset debug --workers 0 --action-repeat 200 --total-timesteps 400 --backgrounds"
    run_main(dreamerv3, *run, *flags.split(), tmp_path / "train/videos")
    assert "backgrounds 1 frames in 1 videos" in capsys.readouterr().out
    for split in ("train", "val"):
        run_main(dreamerv3, *run, "--eval-only", "--backgrounds", tmp_path / split / "videos")
    assert len(list(tmp_path.glob("run/eval/policy*.gif"))) == 2

    (tmp_path / "train").rename(tmp_path / "moved")
    run_main(dreamerv3, *run, "--total-timesteps", 800, "--backgrounds", tmp_path / "moved/videos")
    save_image(tmp_path / "moved/videos/1.png")
    for flags in ([], ["--backgrounds", tmp_path / "val/videos"]):
        with pytest.raises(UserError, match="does not hold the (pictures|images)"):
            run_main(dreamerv3, *run, "--total-timesteps", 1200, *flags)
    for name in ("none", "synthetic"):
        with pytest.raises(UserError, match="--backgrounds is"):
            run_main(dreamerv3, *run, "--total-timesteps", 1200, "--backgrounds", name)


def test_progress_bar_writes_few_lines_to_log_file(capsys):
    for _ in make_progress_bar(range(30), desc="loading"):
        time.sleep(0.02)
    assert capsys.readouterr().err.count("loading") == 2


@dataclasses.dataclass
class OtherTaskArgs(common.Args):
    def make_env(self, seed):
        return common.Wrapper(common.Args.make_env(dataclasses.replace(self, env_id="walker_walk"), seed))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_given_backgrounds_reach_a_forks_environment(workers, tmp_path):
    save_image(tmp_path / "0.png", (255, 0, 0))
    args = OtherTaskArgs(backgrounds=str(tmp_path), render_quality="low", workers=workers)
    loaded = backgrounds.load_backgrounds(args)
    save_image(tmp_path / "0.png", (0, 255, 0))  # would show if the directory were loaded again
    with contextlib.closing(common.Envs(args, backgrounds=loaded)) as envs:
        assert envs.backgrounds is loaded
        assert envs.receive().image[0, 0, 0].tolist() == [255, 0, 0]
    assert type(args.backgrounds) is str
