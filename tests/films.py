"""Videos for tests, written as phones and cameras write them."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

TICKS = 6000  # a second


def film(
    path,
    pictures,
    *,
    rate=30,
    times=None,
    codec="libx264",
    pixels="yuv420p",
    matrix="ITU601",
    hlg=False,
    rotation=0,
    mirrored=False,
    sound=0,
    options=None,
):
    """`rotation` is the anticlockwise turn, in degrees, that a player must give the pictures before it mirrors them.

    `sound` is the length in seconds of a silent track.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w", options=options) as container:
        quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        quality = {"crf": "10"} if codec.startswith("lib") else {}
        stream = container.add_stream(codec, rate, quality | quiet)
        encoder = stream.codec_context
        encoder.height, encoder.width = pictures[0].shape[:2]
        encoder.pix_fmt = pixels
        stream.set_display_rotation(rotation, hflip=mirrored)
        encoder.colorspace = {"ITU709": 1, "ITU601": 6, "BT2020": 9}[matrix]
        if hlg:
            encoder.color_trc = ColorTrc.ARIB_STD_B67
            encoder.color_primaries = ColorPrimaries.BT2020
        if times is not None:
            encoder.time_base = Fraction(1, TICKS)
        if sound:
            track = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), np.float32), "fltp", "mono")
            silence.rate, silence.pts = 8000, 0
            container.mux([*track.encode(silence), *track.encode()])
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24").reformat(format=pixels, dst_colorspace=matrix)
            if times is not None:
                frame.pts, frame.time_base = round(times[index] * TICKS), Fraction(1, TICKS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
