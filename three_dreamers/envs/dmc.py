"""The DeepMind Control Suite, with or without distractions, and MuJoCo's OpenGL backend."""

import contextlib
import ctypes.util
import difflib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from three_dreamers.args import DMC_EPISODE_LENGTH, LEVELS, RunArgs
from three_dreamers.console import fail, get_first_line
from three_dreamers.data import Actions
from three_dreamers.envs.backgrounds import BACKGROUND_SIZE, load_backgrounds
from three_dreamers.envs.base import Env, rescale_action
from three_dreamers.envs.distraction import CAMERA_DOMAINS, CameraDistractor, ColorDistractor, VideoDistractor

CAMERAS = {"quadruped": 2}  # other domains use camera 0
FLOOR_ALPHAS = {"reacher": 0.0, "cartpole": 0.3, "finger": 0.3, "ball_in_cup": 0.3}  # other floors are opaque


class DMControlEnv(Env):
    """A task of the suite. Backgrounds replace its skybox texture."""

    limit = DMC_EPISODE_LENGTH  # the lqr tasks have no time limit of their own

    def __init__(self, args: RunArgs, seed: np.random.SeedSequence) -> None:
        logging.getLogger("absl").setLevel(logging.ERROR)
        with use_gl_backend(args.uses_pixels), report_gl_errors():
            from dm_control import suite

        tasks = {"_".join(pair): pair for pair in suite.ALL_TASKS}
        check_task(args.env_id, list(tasks))
        domain, task = tasks[args.env_id]
        if args.uses_distractor("camera") and domain not in CAMERA_DOMAINS:
            fail(f"--distraction moves the camera of {', '.join(CAMERA_DOMAINS)} only; see --distractors")
        task_seed, *distractor_seeds = seed.spawn(4)
        self.task = suite.load(domain, task, {"random": np.random.RandomState(np.random.MT19937(task_seed))})
        self.physics = self.task.physics
        self.action_spec = self.task.action_spec()
        self.actions = Actions(self.action_spec.shape[0], discrete=False)
        self.camera = CAMERAS.get(domain, 0)
        self.distractors: list[VideoDistractor | CameraDistractor | ColorDistractor] = []
        if args.uses_pixels:
            self.create_renderer(args)
            self.create_distractors(args, domain, distractor_seeds)
        else:
            self.physics._make_rendering_contexts = lambda: None  # quadruped_escape asks for them at each reset

    def create_renderer(self, args: RunArgs) -> None:
        from dm_control import _render, mujoco

        self.render_flags = {}
        if args.render_quality == "low":
            self.render_flags = {"shadow": False, "reflection": False}
            self.physics.model.vis.quality.offsamples = 0
            self.physics.model.vis.quality.shadowsize = 0
        with report_gl_errors():
            if _render.BACKEND == "off":  # an earlier environment in this process did without pixels
                importlib.reload(_render)
            from OpenGL import GL

            # physics.render would build a Camera for each frame, which doubles a frame's cost.
            self.view = mujoco.Camera(self.physics, args.image_size, args.image_size, self.camera)
            self.renderer = f"{_render.BACKEND}, {self.call_gl(GL.glGetString, GL.GL_RENDERER).decode()}"

    def create_distractors(self, args: RunArgs, domain: str, seeds: list[np.random.SeedSequence]) -> None:
        """Give each distractor its own generator, so that it behaves the same with or without the others."""
        self.image_rng, camera_rng, color_rng = map(np.random.default_rng, seeds)
        self.backgrounds = load_backgrounds(args)
        self.background_index: int | None = None  # of the image in the skybox
        if self.backgrounds:
            self.prepare_skybox(args.env_id, domain)
            if self.backgrounds.videos:
                self.video = VideoDistractor(self.backgrounds.videos, args.dynamic, self.image_rng)
                self.distractors.append(self.video)
        scale = LEVELS[args.distraction].scale if args.distraction in LEVELS else 0.0
        if args.uses_distractor("camera"):
            self.distractors.append(CameraDistractor(self.physics, domain, scale, args.dynamic, camera_rng))
        if args.uses_distractor("colours"):
            self.distractors.append(ColorDistractor(self.physics, scale, args.dynamic, color_rng))

    def call_gl(self, function: Callable[..., Any], *args: object) -> Any:
        with self.physics.contexts.gl.make_current() as context:
            return context.call(function, *args)

    def prepare_skybox(self, env_id: str, domain: str) -> None:
        """Resize the skybox texture and set the floor's alpha. Raise UserError if no pixel shows the skybox."""
        import mujoco
        from OpenGL import GL

        model = self.physics.model
        self.skybox_id = list(model.tex_type).index(mujoco.mjtTexture.mjTEXTURE_SKYBOX.value)
        model.tex_width[self.skybox_id] = BACKGROUND_SIZE
        model.tex_height[self.skybox_id] = BACKGROUND_SIZE
        self.physics.named.model.mat_rgba["grid", "a"] = FLOOR_ALPHAS.get(domain, 1.0)
        # The texture is rarely minified, so do not generate mipmaps at each upload.
        self.call_gl(GL.glBindTexture, GL.GL_TEXTURE_CUBE_MAP, self.physics.contexts.mujoco.ptr.texture[self.skybox_id])
        self.call_gl(GL.glTexParameteri, GL.GL_TEXTURE_CUBE_MAP, GL.GL_TEXTURE_MAX_LEVEL, 0)

        self.physics.forward()
        frames = []
        for value in (0, 255):
            self.upload_skybox(np.full((BACKGROUND_SIZE, BACKGROUND_SIZE, 3), value, np.uint8))
            frames.append(self.render())
        if np.array_equal(frames[0], frames[1]):
            self.close()
            fail(f"--backgrounds would not be visible: the camera of --env-id {env_id} does not show the skybox")

    def upload_skybox(self, image: np.ndarray) -> None:
        import mujoco

        model = self.physics.model
        model.tex_data[model.tex_adr[self.skybox_id] :][: image.size] = image.ravel()
        self.call_gl(mujoco.mjr_uploadTexture, model.ptr, self.physics.contexts.mujoco.ptr, self.skybox_id)

    def render(self) -> np.ndarray:
        return self.view.render(render_flag_overrides=self.render_flags).copy()

    def reset(self) -> None:
        self.observation = self.task.reset().observation  # dm_control's state vectors, by name
        for distractor in self.distractors:
            distractor.reset()

    def step(self, action: np.ndarray) -> tuple[float, bool, bool]:
        time_step = self.task.step(rescale_action(action, self.action_spec.minimum, self.action_spec.maximum))
        self.observation = time_step.observation
        for distractor in self.distractors:
            distractor.step()
        return time_step.reward, time_step.last(), time_step.discount == 0

    def frame(self) -> np.ndarray:
        self.call_gl(self.physics.contexts.gl._platform_make_current)  # dm_control misses other libraries' switches
        if self.backgrounds:
            if self.backgrounds.videos:
                index = self.video.get_index()
            else:  # TaskSense's protocol: an independent image for each frame
                index = int(self.image_rng.integers(len(self.backgrounds.images)))
            if index != self.background_index:
                self.upload_skybox(self.backgrounds.get_image(index))
                self.background_index = index
        return self.render()

    def bodies(self) -> np.ndarray:
        """Return the segmentation: each pixel's body id, (image_size, image_size). The world and the skybox are 0."""
        import mujoco

        ids, object_types = self.view.render(segmentation=True).transpose(2, 0, 1)
        is_geom = object_types == mujoco.mjtObj.mjOBJ_GEOM.value
        return np.where(is_geom, self.physics.model.geom_bodyid[np.where(is_geom, ids, 0)], 0)

    def close(self) -> None:
        self.physics.free()


def check_task(env_id: str, tasks: Sequence[str]) -> None:
    if env_id not in tasks:
        nearest = ", ".join(difflib.get_close_matches(env_id, tasks, cutoff=0.3) or tasks)
        fail(f"--env-id {env_id} is not a dm_control task, gym/<id>, dmlab/<level> or own/<name>; nearest: {nearest}")


@contextlib.contextmanager
def use_gl_backend(uses_pixels: bool) -> Iterator[None]:
    """Set MUJOCO_GL, which MuJoCo reads at import. Without pixels it is "off", inside the with block only."""
    if uses_pixels:
        select_gl_backend()
        yield
        return
    previous = os.environ.get("MUJOCO_GL")
    os.environ["MUJOCO_GL"] = "off"
    try:
        yield
    finally:
        del os.environ["MUJOCO_GL"]
        if previous is not None:
            os.environ["MUJOCO_GL"] = previous


def select_gl_backend() -> None:
    """Set MUJOCO_GL to EGL if that has a device, or else to OSMesa. Keep a value that the user has set."""
    if os.getenv("MUJOCO_GL") or sys.platform != "linux":
        return
    device_count = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        get_function = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
        get_function.restype = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        if query_devices := get_function(b"eglQueryDevicesEXT"):
            query_devices(0, None, ctypes.byref(device_count))
    if device_count.value or "MUJOCO_EGL_DEVICE_ID" in os.environ:  # a named GPU rules out software rendering
        os.environ["MUJOCO_GL"] = "egl"
    elif ctypes.util.find_library("OSMesa"):
        os.environ["MUJOCO_GL"] = "osmesa"


@contextlib.contextmanager
def report_gl_errors() -> Iterator[None]:
    """Turn a failure to load or initialize OpenGL into a one-line UserError."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ModuleNotFoundError:
        raise
    except Exception as error:
        names = ("MUJOCO_GL", "MUJOCO_EGL_DEVICE_ID")
        settings = " with ".join(f"{name}={os.environ[name]}" for name in names if name in os.environ)
        fail(
            f"{settings or 'OpenGL'} does not work here ({get_first_line(error)}); unset any such variable that you "
            "set, or install OpenGL (Debian or Ubuntu: sudo apt-get install libegl1 libgl1 libgl1-mesa-dri)"
        )


def patch_gymnasium_viewer() -> None:
    """If Gymnasium's MuJoCo viewer is loaded, make it use its own OpenGL context, not the latest one created."""
    viewer_class: Any = getattr(sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering"), "OffScreenViewer", None)
    if viewer_class is None or viewer_class.render.__module__ == __name__:
        return
    render, free = viewer_class.render, viewer_class.free

    def render_in_own_context(viewer: Any, *args: Any, **kwargs: Any) -> Any:
        viewer.make_context_current()
        return render(viewer, *args, **kwargs)

    def free_in_own_context(viewer: Any) -> None:
        with contextlib.suppress(Exception):  # also called by __del__: at exit, and after a failed __init__
            viewer.make_context_current()
            viewer.con.free()
            free(viewer)

    viewer_class.render, viewer_class.free = render_in_own_context, free_in_own_context
