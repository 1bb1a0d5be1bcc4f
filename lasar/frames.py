"""A picture, however a camera, a simulator or a file gives it, as 8-bit RGB."""

import numpy as np
from PIL import ExifTags, Image, ImageOps

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
_ROUNDING = 0.5 / 255


def to_rgb(picture: np.ndarray | Image.Image) -> np.ndarray:
    """uint8 [H,W,3] from a PIL image, or from grey, RGB or RGBA pixels that are uint8, uint16 or floats in [0, 1]."""
    if isinstance(picture, Image.Image):
        if picture.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # it would copy an upright picture too
            picture = ImageOps.exif_transpose(picture)
        if not picture.mode.startswith(("I", "F")) and picture.mode != "RGB":  # it would clip those to white or black
            picture = picture.convert("RGB")
    pixels = np.asarray(picture)
    if pixels.ndim not in (2, 3) or not pixels.size or np.atleast_3d(pixels).shape[2] not in _CHANNELS:
        found = list(pixels.shape) or type(picture).__name__
        raise ValueError(f"a frame must be a PIL image or an array [H,W], [H,W,3] or [H,W,4], got {found}")
    pixels = _to_bytes(np.atleast_3d(pixels)[..., :3])
    if pixels.shape[2] == 3 and pixels.flags.c_contiguous:
        return pixels
    # A channel at a time, which NumPy copies several times faster than it does pixels of three.
    return np.dstack([pixels[..., channel % pixels.shape[2]] for channel in range(3)])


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
    levels = np.multiply(pixels, 255, dtype=np.float32)
    return np.rint(levels, out=levels).astype(np.uint8)
