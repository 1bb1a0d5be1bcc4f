"""A picture, however a camera, a simulator or a file gives it, as 8-bit RGB."""

import numpy as np
from PIL import Image, ImageOps

_CHANNELS: dict[int, list[int] | slice] = {1: [0, 0, 0], 3: slice(None), 4: slice(3)}  # grey, RGB and RGBA
_ROUNDING = 0.5 / 255


def to_rgb(picture: np.ndarray | Image.Image) -> np.ndarray:
    """uint8 [H,W,3] from a PIL image, or from grey, RGB or RGBA pixels that are uint8, uint16 or floats in [0, 1]."""
    if isinstance(picture, Image.Image):
        picture = ImageOps.exif_transpose(picture)
        if not picture.mode.startswith(("I", "F")):  # Pillow would clip those to white or black
            picture = picture.convert("RGB")
    pixels = np.asarray(picture)
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] not in _CHANNELS:
        raise ValueError(f"a frame must be a PIL image or an array [H,W], [H,W,3] or [H,W,4], got {list(pixels.shape)}")
    pixels = np.atleast_3d(pixels)
    return _to_bytes(pixels[..., _CHANNELS[pixels.shape[2]]])


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.type is np.uint8:
        return pixels
    if pixels.dtype.type is np.uint16:
        return (pixels >> 8).astype(np.uint8)
    if pixels.dtype.kind != "f":
        raise ValueError(f"a frame must be uint8, uint16 or float, got {pixels.dtype}")
    low, high = pixels.min(), pixels.max()
    if not -_ROUNDING < low <= high < 1 + _ROUNDING:
        raise ValueError(f"a float frame must lie in [0, 1], and this one runs from {low:g} to {high:g}")
    return np.rint(255 * pixels.astype(np.float32)).astype(np.uint8)
