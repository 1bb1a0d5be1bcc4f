import itertools
import os
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from films import film
from PIL import ExifTags, Image

from lasar.media import read_frames

CORNERS = np.array([[[200, 60, 60], [60, 200, 60]], [[60, 60, 200], [220, 220, 220]]], np.uint8)
PICTURE = CORNERS.repeat(16, 0).repeat(32, 1)


def frames_of(source, fps=2):
    return list(read_frames(source, fps))


def assert_shows(rgb, picture, tolerance=6):
    assert (rgb.shape, rgb.dtype) == (picture.shape, np.uint8)
    assert np.median(np.abs(rgb.astype(int) - picture).max(2)) <= tolerance


@pytest.mark.parametrize(("turns", "mirrored"), list(itertools.product(range(4), [False, True])))
def test_a_turned_or_mirrored_video_comes_upright(tmp_path, turns, mirrored):
    video = film(tmp_path / "IMG_0001.MOV", [PICTURE], rotation=90 * turns, mirrored=mirrored)
    shown = np.rot90(PICTURE, turns)
    assert np.abs(frames_of(video)[0].rgb.astype(int) - (shown[:, ::-1] if mirrored else shown)).mean() < 10


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("hevc.mp4", {"codec": "libx265", "pixels": "yuv420p10le"}),
        ("12:30 %d é.mp4", {"matrix": "ITU709"}),
        ("browser.webm", {"codec": "libvpx-vp9"}),
        ("bare.h264", {}),
    ],
)
def test_codecs_keep_their_colours_and_times(tmp_path, monkeypatch, name, settings):
    film(tmp_path / name, [PICTURE] * 26, rate=25, **settings)
    monkeypatch.chdir(tmp_path)
    frames = frames_of(type(tmp_path)(name))
    assert [frame.name for frame in frames] == ["0.000 s", "0.520 s", "1.000 s"]
    assert_shows(frames[-1].rgb, PICTURE)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (31, 63)])
def test_odd_sizes_are_kept(tmp_path, height, width):
    picture = PICTURE[:height, :width].copy()
    video = film(tmp_path / "odd.mp4", [picture] * 2, rate=Fraction(30000, 1001), pixels="yuv444p", rotation=90)
    assert_shows(frames_of(video)[0].rgb, np.rot90(picture))


def test_a_title_in_another_encoding_is_no_obstacle(tmp_path):
    video = film(tmp_path / "video.mp4", [PICTURE])
    assert b"VideoHandler" in video.read_bytes()
    video.write_bytes(video.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert_shows(frames_of(video)[0].rgb, PICTURE)


def test_hdr_is_mapped_to_ordinary_colours(tmp_path):
    # BT.709's red and green, at HLG's reference white in BT.2020 (ITU-R BT.2408). Unmapped, they are pink and olive.
    signal = np.array([[[167, 66, 32], [133, 187, 74]]], np.uint8).repeat(32, 0).repeat(32, 1)
    video = film(tmp_path / "hdr.mov", [signal], codec="libx265", pixels="yuv420p10le", matrix="BT2020", hlg=True)
    red, green = frames_of(video)[0].rgb[16, [16, 48]].astype(int)
    assert max(red[1], red[2]) < red[0] / 4 and max(green[0], green[2]) < green[1] / 3


@pytest.mark.parametrize(
    ("times", "fps", "taken"),
    [
        (np.arange(250) / 240, 2, [0, 0.5, 1]),  # slow motion
        ([7, 7.1, 7.2, 7.6, 10, 10.01], 2, [0, 0.6, 3]),  # a late start, and a pause that is not filled with repeats
        (np.arange(7) / 30, 30, np.arange(7) / 30),  # none is lost to rounding
    ],
)
def test_frames_are_taken_by_time(tmp_path, times, fps, taken):
    video = film(tmp_path / "video.mkv", [PICTURE] * len(times), times=times)
    assert [frame.name for frame in frames_of(video, fps)] == [f"{time:.3f} s" for time in taken]


def test_a_video_is_never_held_whole(tmp_path):
    video = film(tmp_path / "video.mp4", [PICTURE] * 300)
    frames = read_frames(video, 30)
    next(frames)
    tracemalloc.start()
    count = sum(frame.rgb.copy().size > 0 for frame in frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 299 and peak < 30 * PICTURE.nbytes


@pytest.mark.parametrize(("count", "last"), [(6, ["0.500 s"]), (9, ["0.500 s", "0.800 s"])])
def test_the_last_frame_can_be_had_once_whatever_the_rate(tmp_path, count, last):
    video = film(tmp_path / "video.mp4", [255 - PICTURE] * (count - 1) + [PICTURE], rate=10)
    frames = list(read_frames(video, 2, with_last=True))
    assert [frame.name for frame in frames] == ["0.000 s", *last]
    assert_shows(frames[-1].rgb, PICTURE)


def test_a_folder_is_read_in_natural_order_without_its_strays(tmp_path):
    names = ["frame.png", "Frame1.JPG", "frame2.png", "FRAME03.webp", "frame10.Jpeg", "frame100.tif"]
    for name in [*names, ".hidden.png"]:
        Image.fromarray(PICTURE).save(tmp_path / name)
    for name in ["._frame2.png", ".DS_Store", "Thumbs.db", "notes.txt", "poses.json", "plan.pdf"]:
        (tmp_path / name).write_text("not a picture")
    (tmp_path / "more.png").mkdir()
    assert [frame.name for frame in frames_of(tmp_path)] == names


@pytest.mark.parametrize(
    "stems",
    [
        ["0.0", "0.05", "0.25", "0.5", "1", "1.125", "1.2", "10.0"],
        ["t_1305031102.175304", "t_1305031102.2", "t_1305031102.211214"],
        ["0.050", "0.250", "0.500", "1.000"],
        ["cam1.2", "cam1.9", "cam1.10", "cam1.11", "cam2.1"],
        ["frame.2", "frame.9", "frame.11"],
    ],
)
def test_times_and_counters_with_a_point_keep_their_order(tmp_path, stems):
    for stem in stems:
        Image.fromarray(PICTURE).save(tmp_path / f"{stem}.png")
    assert [frame.name.removesuffix(".png") for frame in frames_of(tmp_path)] == stems


def test_images_of_every_kind_give_the_same_picture(tmp_path):
    image, exif = Image.fromarray(PICTURE), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for suffix in ("jpg", "png", "tif"):
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"sideways.{suffix}", exif=exif)
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "print.jpg")
    image.quantize().save(tmp_path / "palette.png")
    image.save(tmp_path / "misnamed.jpg", "PNG")
    grey = PICTURE[..., 0]
    Image.fromarray(grey).save(tmp_path / "grey.png")
    for suffix, dtype in (("png", np.uint16), ("pgm", np.int32), ("tif", np.uint16)):  # all are stored in 16 bits
        Image.fromarray(grey.astype(dtype) * 257).save(tmp_path / f"grey16.{suffix}")
    for name, rgb in frames_of(tmp_path):
        assert_shows(rgb, np.dstack([grey] * 3) if name.startswith("grey") else PICTURE)
    assert_shows(frames_of(tmp_path / "sideways.jpg")[0].rgb, PICTURE)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.mp4", b"", "cannot read the video .*empty.mp4"),
        ("notes.txt", b"Some notes.\n" * 500, "notes.txt holds no video"),
        ("broken.png", b"\x89PNG\r\n\x1a\n", "cannot read the image .*broken.png"),
        ("script.png", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "cannot identify"),
        ("IMG_1.HEIC", b"", "convert it to JPEG"),
    ],
    ids=lambda value: value if "." in str(value)[:12] else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        frames_of(tmp_path / name)


def test_other_bad_sources_are_named(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        frames_of(tmp_path)
    with pytest.raises(FileNotFoundError, match="no video or folder"):
        frames_of(tmp_path / "absent.mp4")
    for fps in (0, -1, np.nan, np.inf):
        with pytest.raises(ValueError, match="fps must be"):
            frames_of(tmp_path, fps)
    Image.fromarray(np.full((4, 4), 2.5, np.float32)).save(tmp_path / "depth.tif")
    with pytest.raises(ValueError, match=r"depth\.tif: a float frame must lie in \[0, 1\]"):
        frames_of(tmp_path)
    with av.open(tmp_path / "memo.wav", "w") as container:
        stream, silence = container.add_stream("pcm_s16le", 8000), np.zeros((1, 1600), np.int16)
        sound = av.AudioFrame.from_ndarray(silence)
        sound.rate = 8000
        container.mux(stream.encode(sound))
    with pytest.raises(ValueError, match="holds no video"):
        frames_of(tmp_path / "memo.wav")


@pytest.mark.parametrize(
    ("name", "options"), [("video.mp4", {}), ("video.mp4", {"movflags": "faststart"}), ("video.mkv", {})]
)
def test_half_a_download_is_not_taken_for_the_whole(tmp_path, name, options):
    noise = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    video = film(tmp_path / name, noise, rate=5, options=options)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    with pytest.raises(ValueError, match=f"{name}(: Invalid data| is cut short)"):
        frames_of(video)


@pytest.mark.parametrize("name", ["video.mp4", "video.mkv"])
def test_sound_may_outlast_the_pictures(tmp_path, name):
    assert len(frames_of(film(tmp_path / name, [PICTURE] * 5, rate=5, sound=4))) == 2


@pytest.mark.parametrize(("name", "codec"), [("video.wmv", "wmv2"), ("video.flv", "flv")])
def test_a_time_lapse_is_not_taken_for_a_cut_video(tmp_path, name, codec):
    assert len(frames_of(film(tmp_path / name, [PICTURE] * 8, rate=Fraction(1, 5), codec=codec))) == 8


def test_an_animation_is_not_taken_for_its_first_picture(tmp_path):
    first, second = Image.fromarray(PICTURE), Image.fromarray(255 - PICTURE)
    first.save(tmp_path / "phone.jpg", "MPO", save_all=True, append_images=[second])
    assert_shows(frames_of(tmp_path)[0].rgb, PICTURE)
    first.save(tmp_path / "walk.webp", save_all=True, append_images=[second])
    with pytest.raises(ValueError, match=r"walk\.webp: it is an animation"):
        frames_of(tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_big_picture_with_a_latin_1_name_is_read_quietly(tmp_path, monkeypatch):
    Image.fromarray(PICTURE).save(tmp_path / os.fsdecode(b"caf\xe9.png"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 32 * 64 - 1)
    assert frames_of(tmp_path)[0].name == "caf\ufffd.png"
