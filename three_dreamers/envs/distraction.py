"""The Distracting Control Suite's video, color and camera distractors, with the ranges of Stone et al. (2021).

Each has reset, called at the start of an episode, and step, called after every environment step.
"""

import math
from typing import Any

import numpy as np

CAMERA_DOMAINS = ("ball_in_cup", "cartpole", "cheetah", "finger", "hopper", "reacher", "walker")
REFERENCE_DISTANCE = 4.0  # meters; the camera's speed is proportional to its distance over this

# Each of these is multiplied by the level's scale. Speeds are per environment step.
MAX_ANGLE = math.pi / 2  # the change in azimuth, polar angle and roll, to either side
MAX_ZOOM_IN = 0.5  # fractions of the camera's distance
MAX_ZOOM_OUT = 1.5
MAX_SPEED = 0.4  # meters
SPEED_STD = 0.1
MAX_ROLL_SPEED = math.pi / 50
ROLL_SPEED_STD = math.pi / 300
COLOR_STD = 0.03


class VideoDistractor:
    """Plays one of `videos` (ranges of image indices) per episode, forward and backward from a random frame."""

    def __init__(self, videos: list[range], dynamic: bool, rng: np.random.Generator) -> None:
        self.videos = videos
        self.dynamic = dynamic
        self.rng = rng

    def reset(self) -> None:
        self.video = self.videos[self.rng.integers(len(self.videos))]
        self.position = int(self.rng.integers(len(self.video)))
        self.direction = int(self.rng.choice([-1, 1])) if self.dynamic else 0

    def step(self) -> None:
        self.position += self.direction
        if self.position <= 0:
            self.position = 0
            self.direction = abs(self.direction)
        if self.position >= len(self.video):  # the last frame shows twice, as in the original
            self.position = len(self.video) - 1
            self.direction = -abs(self.direction)

    def get_index(self) -> int:
        return self.video[self.position]


class ColorDistractor:
    """A random walk of every material's RGB values, within `scale` of the model's own."""

    def __init__(self, physics: Any, scale: float, dynamic: bool, rng: np.random.Generator) -> None:
        self.rgb = physics.model.mat_rgba[:, :3]  # a view into the model
        self.low = (self.rgb - scale).clip(0, 1)
        self.high = (self.rgb + scale).clip(0, 1)
        self.std = COLOR_STD * scale if dynamic else 0.0
        self.rng = rng

    def reset(self) -> None:
        self.rgb[:] = self.rng.uniform(self.low, self.high)

    def step(self) -> None:
        self.rgb[:] = self.rng.normal(self.rgb, self.std).clip(self.low, self.high)


class CameraDistractor:
    """A random walk of camera 0's velocity, within bounds around its default pose. Its look-at point is unchanged."""

    def __init__(self, physics: Any, domain: str, scale: float, dynamic: bool, rng: np.random.Generator) -> None:
        self.position = physics.data.cam_xpos[0]  # views into MuJoCo's data, which every physics step overwrites
        self.rotation = physics.data.cam_xmat[0].reshape(3, 3)  # columns: right, up, backward
        self.center_of_mass = physics.data.subtree_com[1]
        self.is_tracking = bool(physics.model.cam_mode[0])
        self.origin = self.center_of_mass if self.is_tracking else np.zeros(3)  # of the spherical coordinates
        self.is_top_down = domain == "reacher"
        self.scale = scale
        self.max_angle = scale * MAX_ANGLE
        self.speed_scale = scale if dynamic else 0.0
        self.rng = rng

    def reset(self) -> None:
        default = to_spherical(self.position - self.origin)
        distance = default[0]
        self.relative_distance = distance / REFERENCE_DISTANCE
        self.low = default - self.scale * np.array([MAX_ZOOM_IN * distance, MAX_ANGLE, MAX_ANGLE])
        self.high = default + self.scale * np.array([MAX_ZOOM_OUT * distance, MAX_ANGLE, MAX_ANGLE])
        if not self.is_top_down:  # stay on the same side of the body, and above it
            self.low = np.maximum(self.low, [0, -math.pi, 0])
            self.high = np.minimum(self.high, [math.inf, 0, math.pi / 2])
        self.target = self.compute_target()

        self.offset = to_cartesian(self.rng.uniform(self.low, self.high))
        self.roll = self.scale * self.rng.uniform(-MAX_ANGLE, MAX_ANGLE)
        self.velocity = normalize(self.rng.standard_normal(3)) * self.speed_scale * self.rng.uniform(0, MAX_SPEED)
        self.roll_speed = self.speed_scale * self.rng.uniform(-MAX_ROLL_SPEED, MAX_ROLL_SPEED)
        self.step()

    def step(self) -> None:
        self.update_offset()
        self.update_roll()
        if self.is_tracking:
            self.target = self.compute_target()
        self.position[:] = self.origin + self.offset
        cos, sin = math.cos(self.roll), math.sin(self.roll)
        self.rotation[:] = self.compute_look_at_rotation() @ [[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]

    def update_offset(self) -> None:
        speed_scale = self.speed_scale * self.relative_distance
        velocity = self.velocity + speed_scale * SPEED_STD * self.rng.standard_normal(3)
        if math.hypot(*velocity) > speed_scale * MAX_SPEED:
            velocity = speed_scale * MAX_SPEED * normalize(velocity)
        offset = to_cartesian(to_spherical(self.offset + velocity).clip(self.low, self.high))
        self.velocity = offset - self.offset  # a bound stops the motion
        self.offset = offset

    def update_roll(self) -> None:
        max_speed = self.speed_scale * MAX_ROLL_SPEED
        speed = self.roll_speed + self.speed_scale * ROLL_SPEED_STD * self.rng.standard_normal()
        roll = np.clip(self.roll + np.clip(speed, -max_speed, max_speed), -self.max_angle, self.max_angle)
        self.roll_speed = roll - self.roll
        self.roll = roll

    def compute_target(self) -> np.ndarray:
        """Return the point on the undisturbed camera's axis that is as far from it as the center of mass."""
        return self.position - math.dist(self.position, self.center_of_mass) * self.rotation[:, 2]

    def compute_look_at_rotation(self) -> np.ndarray:
        """Return the rotation (3, 3), with no roll, that points the camera at the target."""
        x, y, z = backward = normalize(self.position - self.target)
        if self.is_top_down:  # the horizon is degenerate: take the smallest rotation from looking straight down
            right = np.array([1 - x * x / (1 + z), -x * y / (1 + z), -x])
            up = np.array([-x * y / (1 + z), 1 - y * y / (1 + z), -y])
        else:
            right = normalize(np.array([-y, x, 0]))
            up = normalize(np.array([0, 0, 1]) - z * backward)
        return np.array([right, up, backward]).T


def to_spherical(cartesian: np.ndarray) -> np.ndarray:
    """Convert (x, y, z) to (radius, azimuth, polar angle)."""
    x, y, z = cartesian
    return np.array([math.hypot(x, y, z), math.atan2(y, x), math.atan2(math.hypot(x, y), z)])


def to_cartesian(spherical: np.ndarray) -> np.ndarray:
    radius, azimuth, polar = spherical
    direction = [math.sin(polar) * math.cos(azimuth), math.sin(polar) * math.sin(azimuth), math.cos(polar)]
    return radius * np.array(direction)


def normalize(vector: np.ndarray) -> np.ndarray:
    return vector / math.hypot(*vector)
