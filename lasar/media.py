"""Upright RGB frames from a video or a folder of images, one at a time."""

import math
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, SupportsFloat

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from natsort import natsorted, ns
from PIL import Image

from lasar.frames import to_rgb

# Named, because Pillow hands some of its other formats to outside programs.
_FORMATS = ("AVIF", "BMP", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_IMAGE_SUFFIXES = {suffix: kind for suffix, kind in Image.registered_extensions().items() if kind in _FORMATS}
_ANIMATED = ("AVIF", "PNG", "WEBP")  # in the others, further pictures are previews or depth maps
_HEIF_SUFFIXES = (".heic", ".heif")
_FRACTION = re.compile(r"(?<=\d\.)\d+")
_TEXT_CODECS = ("ansi", "bintext", "idf", "xbin")  # FFmpeg plays text files as films
_HDR = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)  # HLG and PQ
_ROUNDING = 1e-3  # seconds: some containers keep times to the millisecond
_END_SLACK = 1.0  # seconds by which a whole video's frames may end before its header says


class Frame(NamedTuple):
    """A picture, and where it came from: a file's name, or a time in the video."""

    name: str
    rgb: np.ndarray  # uint8 [H, W, 3]


def read_frames(source: Path, fps: float, *, with_last: bool = False) -> Iterator[Frame]:
    """Every image of a folder in natural order, one image, or up to `fps` frames for each second of a video.

    `with_last` adds a video's last frame where the rate would pass over it.
    """
    if not 0 < fps < math.inf:
        raise ValueError(f"fps must be a positive number, got {fps}")
    if source.is_dir():
        return map(_read_image, _images_in(source))
    if not source.exists():
        raise FileNotFoundError(f"there is no video or folder at {source}")
    return map(_read_image, [source]) if _is_image(source) else _read_video(source, fps, with_last)


def _is_image(path: Path) -> bool:
    if path.suffix.lower() in _HEIF_SUFFIXES:  # passing over them as strays would lose frames
        raise ValueError(f"{path} is a HEIF image: convert it to JPEG or PNG")
    return path.suffix.lower() in _IMAGE_SUFFIXES


def _images_in(folder: Path) -> list[Path]:
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".") and not path.is_dir()]
    if not (images := [path for path in paths if _is_image(path)]):
        raise ValueError(f"{folder} holds no images; for a video, give the path of its file")
    return _in_order(images)


def _in_order(images: list[Path]) -> list[Path]:
    """Digits after a point are a fraction, unless they count: a time is never written 1.10 beside 1.9."""
    fractions = [digits for path in images for digits in _FRACTION.findall(path.stem)]
    counts = any(len(digits) > 1 and digits.endswith("0") for digits in fractions)
    width = 0 if counts else max(map(len, fractions), default=0)

    def padded(path: Path) -> str:
        return _FRACTION.sub(lambda digits: digits[0].ljust(width, "0"), path.stem)

    return natsorted(images, key=padded, alg=ns.IGNORECASE)


def _read_image(path: Path) -> Frame:
    try:
        # Pillow warns from 89 megapixels, which phones exceed, and refuses from twice that.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            stored = Image.open(path, formats=sorted(set(_IMAGE_SUFFIXES.values())))
        with stored:
            if stored.format in _ANIMATED and getattr(stored, "is_animated", False):
                raise ValueError("it is an animation: convert it to a video")
            deep_grey = stored.format == "PPM" and stored.mode == "I"  # Pillow widens its 16 bits to 32
            name = os.fsencode(path.name).decode(errors="replace")  # one in another encoding could not be printed
            return Frame(name, to_rgb(stored.convert("I;16") if deep_grey else stored))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


def _read_video(path: Path, fps: float, with_last: bool) -> Iterator[Frame]:
    converter = VideoReformatter()  # one for all frames, since it builds tables for HDR

    def shown(seconds: float, frame: av.VideoFrame) -> Frame:
        return Frame(f"{seconds:.3f} s", _upright(_ordinary_colours(frame, converter), frame))

    latest, passed_over = None, None
    try:
        for seconds, frame in _decode(path):
            tick = math.floor((seconds + _ROUNDING) * fps)
            if tick == latest:
                passed_over = seconds, frame
            else:
                latest, passed_over = tick, None
                yield shown(seconds, frame)
        if with_last and passed_over:
            yield shown(*passed_over)
    except av.FFmpegError as error:
        raise ValueError(f"cannot read the video {path}: {error.strerror}") from error
    if latest is None:
        raise ValueError(f"the video {path} has no frames")


def _decode(path: Path) -> Iterator[tuple[float, av.VideoFrame]]:
    """Every frame, with its time in seconds since the first."""
    # Absolute, or FFmpeg would take the "12:" of "12:30.mp4" for a protocol.
    with av.open(path.absolute()) as container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
            raise ValueError(f"{path} holds no video")
        if stream.codec_context is None:
            raise ValueError(f"FFmpeg has no decoder for the video in {path}")
        if stream.codec_context.name in _TEXT_CODECS:
            raise ValueError(f"{path} holds no video")
        stream.codec_context.thread_type = "AUTO"
        start, time, gap, end, end_of_all = None, 0.0, 0.0, 0.0, 0.0
        for packet in container.demux():
            end_of_all = max(end_of_all, _seconds((packet.pts or 0) + (packet.duration or 0), packet.time_base))
            for frame in stream.decode(packet) if packet.stream is stream else ():
                previous, time = time, end if frame.time is None else frame.time  # a bare stream has no times
                start, gap = (time, 0.0) if start is None else (start, time - previous)
                end = time + _seconds(frame.duration, stream.time_base)
                yield time - start, frame
        promised, found = _seconds(stream.duration, stream.time_base), end - (start or 0)
        if not promised and end_of_all:  # Matroska and WebM give one length, and the sound may outlast the pictures
            promised, found = (container.duration or 0) / av.time_base, end_of_all
        if found + gap + _END_SLACK < promised:  # WMV and FLV do not say how long their last frame lasts
            raise ValueError(f"the video {path} is cut short: it ends after {found:.1f} s of {promised:.1f} s")


def _seconds(ticks: int | None, time_base: SupportsFloat | None) -> float:
    return (ticks or 0) * float(time_base or 0)


def _ordinary_colours(frame: av.VideoFrame, converter: VideoReformatter) -> np.ndarray:
    """Phones film in HDR by default, which looks washed out until it is mapped to ordinary colours."""
    trc, primaries = (ColorTrc.BT709, ColorPrimaries.BT709) if frame.color_trc in _HDR else (None, None)
    return converter.reformat(frame, format="rgb24", dst_color_trc=trc, dst_color_primaries=primaries).to_ndarray()


def _upright(rgb: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Turn and mirror as the display matrix says: the pixel at (x, y) is shown at (a·x + c·y, b·x + d·y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return rgb
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5]
    if abs(b) > abs(a):
        rgb, a, d = rgb.swapaxes(0, 1), c, b
    return rgb[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
