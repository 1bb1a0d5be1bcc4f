"""A CPU renderer for axis-aligned boxes: each box is ray-tested only against the pixels that it may cover."""

import math

import numpy as np

from lasar.embodiment import Embodiment
from lasar.worlds.catalogue import Pattern
from lasar.worlds.house import House
from lasar.worlds.interface import Pose, View
from lasar.worlds.jit import jit

NEAR, FAR = 0.01, 1000.0


def render(house: House, body: Embodiment, pose: Pose) -> View:
    """What a pinhole camera on the body sees from a pose."""
    x, y, z = pose.position
    sin_yaw, cos_yaw = math.sin(pose.yaw), math.cos(pose.yaw)
    sin_pitch, cos_pitch = math.sin(pose.pitch), math.cos(pose.pitch)
    camera = np.array(
        [
            (cos_yaw, 0, -sin_yaw),  # right
            (-sin_yaw * sin_pitch, -cos_pitch, -cos_yaw * sin_pitch),  # down
            (-sin_yaw * cos_pitch, sin_pitch, -cos_yaw * cos_pitch),  # forward
            (x, y + body.camera_height, z),  # eye
        ],
        np.float32,
    )
    focal = body.image_width / 2 / math.tan(math.radians(body.horizontal_fov) / 2)
    return View(*_render(house.boxes, house.surfaces, camera, focal, body.image_height, body.image_width))


@jit(fastmath=True, error_model="numpy")
def _render(
    boxes: np.ndarray, surfaces: np.ndarray, camera: np.ndarray, focal: float, height: int, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    # Rays advance one metre along the optical axis per unit, so the distance to a hit is planar depth.
    inverse = np.empty((3, height, width), np.float32)
    for axis in range(3):
        across = np.float32(camera[0, axis] / focal)
        for v in range(height):
            first = np.float32(camera[2, axis] + camera[1, axis] * (v + 0.5 - height / 2) / focal)
            first += across * np.float32(0.5 - width / 2)
            for u in range(width):
                ray = first + across * np.float32(u)
                inverse[axis, v, u] = np.float32(1) / (ray if abs(ray) > 1e-7 else np.float32(1e-7))

    depth = np.full((height, width), FAR, np.float32)
    nearest = np.full((height, width), -1, np.int32)
    corners = np.empty((8, 3), np.float32)
    for box in range(len(boxes)):
        u0, u1, v0, v1 = _cover(boxes, box, camera, focal, height, width, corners)
        x0, y0, z0 = boxes[box, 0] - camera[3, 0], boxes[box, 1] - camera[3, 1], boxes[box, 2] - camera[3, 2]
        x1, y1, z1 = boxes[box, 3] - camera[3, 0], boxes[box, 4] - camera[3, 1], boxes[box, 5] - camera[3, 2]
        # Unsigned indices need no check for wrapping, which lets the compiler vectorise the row.
        for v in range(np.uint32(v0), np.uint32(v1)):
            for u in range(np.uint32(u0), np.uint32(u1)):
                x, y, z = inverse[0, v, u], inverse[1, v, u], inverse[2, v, u]
                enter = max(min(x0 * x, x1 * x), min(y0 * y, y1 * y), min(z0 * z, z1 * z))
                leave = min(max(x0 * x, x1 * x), max(y0 * y, y1 * y), max(z0 * z, z1 * z))
                # The slack keeps a ray along the seam of two boxes from slipping between them.
                if (enter <= leave + np.float32(1e-4)) & (enter > 0) & (enter < depth[v, u]):
                    depth[v, u] = enter
                    nearest[v, u] = box

    rgb = np.zeros((height, width, 3), np.uint8)
    objects = np.full((height, width), -1, np.int16)
    regions = np.full((height, width), -1, np.int16)
    for v in range(height):
        for u in range(width):
            box, distance = nearest[v, u], depth[v, u]
            if box < 0:
                depth[v, u] = 0
                continue
            x = camera[3, 0] + distance / inverse[0, v, u]
            y = camera[3, 1] + distance / inverse[1, v, u]
            z = camera[3, 2] + distance / inverse[2, v, u]
            off_x = min(abs(x - boxes[box, 0]), abs(x - boxes[box, 3]))
            off_y = min(abs(y - boxes[box, 1]), abs(y - boxes[box, 4]))
            off_z = min(abs(z - boxes[box, 2]), abs(z - boxes[box, 5]))
            if off_y <= min(off_x, off_z):
                light = texture(surfaces[box, 3], x, z)
            elif off_x <= off_z:
                light = 0.9 * texture(surfaces[box, 3], z, y)
            else:
                light = 0.78 * texture(surfaces[box, 3], x, y)
            light *= 1 - 0.025 * min(distance, 12)
            for channel in range(3):
                rgb[v, u, channel] = surfaces[box, channel] * light
            objects[v, u], regions[v, u] = surfaces[box, 4], surfaces[box, 5]
    return rgb, depth, objects, regions


@jit(fastmath=True, error_model="numpy")
def _cover(
    boxes: np.ndarray, box: int, camera: np.ndarray, focal: float, height: int, width: int, corners: np.ndarray
) -> tuple[int, int, int, int]:
    """The columns and rows that bound the image of a box, after clipping it to the near plane."""
    for corner in range(8):
        x = boxes[box, 3 * (corner & 1)] - camera[3, 0]
        y = boxes[box, 1 + 3 * (corner >> 1 & 1)] - camera[3, 1]
        z = boxes[box, 2 + 3 * (corner >> 2)] - camera[3, 2]
        for axis in range(3):
            corners[corner, axis] = x * camera[axis, 0] + y * camera[axis, 1] + z * camera[axis, 2]
    left, right, top, bottom = FAR, -FAR, FAR, -FAR
    for corner in range(8):
        x, y, z = corners[corner, 0], corners[corner, 1], corners[corner, 2]
        if z <= NEAR:
            continue
        left, right, top, bottom = min(left, x / z), max(right, x / z), min(top, y / z), max(bottom, y / z)
        for edge in range(3):
            other = corner ^ (1 << edge)
            if corners[other, 2] <= NEAR:
                share = (z - NEAR) / (z - corners[other, 2])
                u, v = (x + share * (corners[other, 0] - x)) / NEAR, (y + share * (corners[other, 1] - y)) / NEAR
                left, right, top, bottom = min(left, u), max(right, u), min(top, v), max(bottom, v)
    u0, u1 = max(0, int(left * focal + width / 2)), min(width, int(right * focal + width / 2 + 1))
    v0, v1 = max(0, int(top * focal + height / 2)), min(height, int(bottom * focal + height / 2 + 1))
    return (u0, u1, v0, v1) if u0 < u1 and v0 < v1 else (0, 0, 0, 0)


@jit(fastmath=True)
def texture(pattern: int, across: float, up: float) -> float:
    """The brightness of a pattern at a point of a surface. The offsets keep `int` away from zero."""
    if pattern == Pattern.TILES.value:
        return 1 - 0.12 * ((int(across * 2 + 64) + int(up * 2 + 64)) & 1)
    if pattern == Pattern.PLANKS.value:
        return 1 - 0.08 * (int(across * 4 + 64) % 3)
    if pattern == Pattern.STRIPED.value:
        return 1 - 0.1 * (int(across * 3 + 64) & 1)
    if pattern == Pattern.PANELLED.value and up < 0.9:
        return 0.82
    return 1.0
