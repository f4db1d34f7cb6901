import csv
import functools
import http.server
import logging
import os
import shutil
import subprocess
import sys
import threading
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from sista_edge import api
from sista_edge.errors import ImageError, SistaError, UsageError
from sista_edge.runtime.data.pen_digits import draw_digit
from sista_edge.runtime.data.video.source import Video
from tests.helpers import ROOT, interrupt_at

av = pytest.importorskip("av")

predict = functools.partial(api.predict, model="digits")

FRAME_COUNT = 72
KEYFRAME_INTERVAL = 6
CONSTANT_TICKS = tuple(range(FRAME_COUNT))
VARIABLE_TICKS = tuple(accumulate(((1, 1, 3, 1, 7) * FRAME_COUNT)[: FRAME_COUNT - 1], initial=0))
CODEC_OPTIONS = {
    "libx264": {"preset": "veryfast", "bf": "2", "sc_threshold": "0"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime"},
    "mpeg4": {"bf": "2"},
    "mpeg2video": {"bf": "2"},
}
MUXER_OPTIONS = {
    ".mp4": {"movflags": "faststart"},
    ".mov": {"movflags": "faststart"},
    ".mkv": {"cluster_time_limit": "200"},
}
FORMATS = [
    *(("mjpeg", suffix) for suffix in (".mkv", ".avi", ".mov")),
    *(("libx264", suffix) for suffix in (".mp4", ".mkv", ".ts", ".avi", ".flv")),
    *(("mpeg2video", suffix) for suffix in (".ts", ".mpg")),
    ("mpeg4", ".avi"),
    *(("libx265", suffix) for suffix in (".mp4", ".ts")),
]


def draw_number(number):
    """Eight stripes that encode `number` in binary, above noise that keeps the packets large."""
    pixels = np.random.default_rng(number).integers(0, 256, (48, 64, 3), np.uint8)
    pixels[:16] = np.repeat([255 * (number >> bit & 1) for bit in range(8)], 8)[:, None]
    return pixels


def decode_number(pixels):
    return sum(int(pixels[8, 8 * bit + 4, 1] > 128) << bit for bit in range(8))


@pytest.fixture(scope="module")
def create_video(tmp_path_factory):
    """Returns the path of a cached, read-only video at 25 ticks per second."""

    @functools.cache
    def encode_video(codec, suffix, ticks=CONSTANT_TICKS, rotation=None):
        path = tmp_path_factory.mktemp("video") / f"clip{suffix}"
        with av.open(path, "w", container_options=MUXER_OPTIONS.get(suffix)) as container:
            options = {"g": str(KEYFRAME_INTERVAL), "threads": "1", **CODEC_OPTIONS.get(codec, {})}
            stream = container.add_stream(codec, 25, options=options)
            stream.cctx.width = 64
            stream.cctx.height = 48
            stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
            if rotation:
                stream.set_display_rotation(*rotation)
            for number, tick in enumerate(ticks):
                frame = av.VideoFrame.from_ndarray(draw_number(number), format="rgb24")
                frame.pts = tick
                frame.time_base = Fraction(1, 25)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return encode_video


def read_frames(source, every=1):
    return list(Video.from_source(str(source)).read_frames(every))


def get_contents(frames):
    """The number drawn in each frame, or None for an error."""
    return [None if isinstance(frame.content, ImageError) else decode_number(frame.content) for frame in frames]


def write_damaged_copy(path, fraction, size=1500):
    content = bytearray(path.read_bytes())
    offset = int(fraction * len(content))
    content[offset : offset + size] = bytes(size)
    Path(path.name).write_bytes(content)
    return path.name


def assert_true_numbers(frames):
    for number, (frame, content) in enumerate(zip(frames, get_contents(frames), strict=True)):
        assert frame.name.endswith(f"#{number}")
        assert content in (number, None)


@pytest.fixture
def clip():
    """The digits in order, twice."""
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (64, 64))
    for digit in [*range(10)] * 2:
        frame = Image.fromarray(draw_digit(digit, np.random.default_rng(0))).convert("RGB").resize((64, 64))
        writer.write(np.asarray(frame))
    writer.release()
    return "clip.avi"


class VideoHandler(http.server.BaseHTTPRequestHandler):
    """Serves `/LENGTH_MODE/PERCENT/NAME`: that percentage of a file, and then closes the connection."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        length_mode, percent, name = self.path.partition("?")[0].split("/")[1:]
        if not Path(name).exists():
            self.send_error(404)
            return
        content = Path(name).read_bytes()
        body = content[: len(content) * int(percent) // 100]
        self.send_response(200)
        self.send_header("Connection", "close")
        if length_mode == "sized":
            self.send_header("Content-Length", str(len(content)))
        if length_mode == "chunked":
            self.send_header("Transfer-Encoding", "chunked")
            body = b"%x\r\n%b\r\n" % (len(body), body) + b"0\r\n\r\n" * (body == content)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), VideoHandler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


def test_video_gives_one_row_per_frame_and_an_annotated_copy(clip):
    rows = predict(clip, every=3, annotate="copies").predictions
    expected = [(f"clip.avi#{number}", str(number % 10)) for number in range(0, 20, 3)]
    assert [(row.path, row.label) for row in rows] == expected
    timestamps = [frame.timestamp for frame in read_frames("copies/clip.mp4")]
    assert timestamps == pytest.approx([0.3 * index for index in range(7)])


@pytest.mark.parametrize(("codec", "suffix"), [*FORMATS, ("libvpx-vp9", ".webm"), ("wmv2", ".wmv")])
@pytest.mark.parametrize("ticks", [CONSTANT_TICKS, VARIABLE_TICKS], ids=["constant", "variable"])
def test_intact_video_gives_every_frame_and_its_timestamp(create_video, codec, suffix, ticks):
    frames = read_frames(create_video(codec, suffix, ticks))
    assert get_contents(frames) == list(range(FRAME_COUNT))
    assert_true_numbers(frames)
    if ticks == CONSTANT_TICKS or suffix not in (".avi", ".mpg"):  # which store no time for some frames
        assert [frame.timestamp for frame in frames] == pytest.approx([tick / 25 for tick in ticks])


@pytest.mark.parametrize(("codec", "suffix"), FORMATS)
@pytest.mark.parametrize("fraction", [0.23, 0.41, 0.6])
def test_damage_gives_error_rows_and_later_frames_keep_their_numbers(create_video, codec, suffix, fraction):
    frames = read_frames(write_damaged_copy(create_video(codec, suffix), fraction))
    contents = get_contents(frames)
    assert len(frames) == FRAME_COUNT
    assert_true_numbers(frames)
    assert 0 < contents.count(None) <= 4 * KEYFRAME_INTERVAL
    assert frames[-1].timestamp == pytest.approx((FRAME_COUNT - 1) / 25)


def test_every_samples_true_numbers_after_damage(create_video):
    frames = read_frames(write_damaged_copy(create_video("mjpeg", ".mkv"), 0.5, 4096), every=2)
    assert [frame.name for frame in frames] == [f"clip.mkv#{number}" for number in range(0, FRAME_COUNT, 2)]
    assert get_contents(frames)[-1] == FRAME_COUNT - 2


def test_index_numbers_a_variable_rate_video_after_damage(create_video):
    frames = read_frames(write_damaged_copy(create_video("libx264", ".mp4", VARIABLE_TICKS), 0.5))
    assert_true_numbers(frames)
    assert None in get_contents(frames) and get_contents(frames)[-1] == FRAME_COUNT - 1


@pytest.mark.parametrize(
    "video", [("mjpeg", ".mkv", VARIABLE_TICKS), ("libx264", ".h264"), ("mjpeg", ".mjpeg")], ids=lambda video: video[1]
)
def test_unknown_lost_frame_count_ends_the_video_with_an_error(create_video, video):
    *frames, failure = read_frames(write_damaged_copy(create_video(*video), 0.5))
    assert frames and get_contents(frames) == list(range(len(frames)))
    assert "cannot be numbered" in str(failure.content)


@pytest.mark.parametrize(("codec", "suffix"), [*FORMATS, ("wmv2", ".wmv")])
def test_truncated_file_keeps_its_frames_and_ends_with_an_error(create_video, codec, suffix):
    content = create_video(codec, suffix).read_bytes()
    Path(f"clip{suffix}").write_bytes(content[: len(content) * 80 // 100])
    *frames, failure = read_frames(f"clip{suffix}")
    assert len(frames) > FRAME_COUNT / 2 and get_contents(frames) == list(range(len(frames)))
    assert "Copy the file again" in str(failure.content)


def test_truncated_and_invalid_files_give_error_rows(clip):
    content = Path(clip).read_bytes()
    Path(clip).write_bytes(content[: 2 * len(content) // 3])
    Path("text.mp4").write_text("no")
    *frames, truncated, text = predict([clip, "text.mp4"]).predictions
    assert frames[1].label == "1" and "of its 20 frames" in truncated.error and "no frames" in text.error


def test_frames_hidden_by_an_edit_list_are_not_missing(create_video):
    path = create_video("libx264", ".mp4", tuple(range(-21, FRAME_COUNT - 21)))
    frames = read_frames(path)
    assert get_contents(frames) == list(range(21, FRAME_COUNT))
    assert (frames[0].timestamp, Video.from_source(str(path)).estimate_frame_count()) == (0, FRAME_COUNT - 21)


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
def test_recording_that_starts_between_keyframes_has_no_error(create_video, codec):
    content = create_video(codec, ".ts").read_bytes()
    Path("clip.ts").write_bytes(content[len(content) // 3 // 188 * 188 :])
    contents = get_contents(read_frames("clip.ts"))
    assert contents == list(range(contents[0], FRAME_COUNT))


def test_concatenated_recordings_have_no_error_and_increasing_timestamps(create_video):
    Path("clip.ts").write_bytes(2 * create_video("libx264", ".ts").read_bytes())
    frames = read_frames("clip.ts")
    assert get_contents(frames) == 2 * list(range(FRAME_COUNT))
    assert frames[-1].timestamp == pytest.approx((2 * FRAME_COUNT - 1) / 25)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied(create_video, degrees, is_mirrored):
    expected = np.rot90(read_frames(create_video("mjpeg", ".mov", (0,)))[0].content, degrees // 90)
    (frame,) = read_frames(create_video("mjpeg", ".mov", (0,), (degrees, is_mirrored)))
    assert np.array_equal(frame.content, expected[:, ::-1] if is_mirrored else expected)


@pytest.mark.parametrize(
    ("suffix", "other_suffix"), [(".ts", ".M2TS"), (".h264", ".264"), (".mp4", ".3gp"), (".flv", ".flv")]
)
def test_usual_extensions_are_read_as_video(create_video, suffix, other_suffix):
    path = shutil.copy(create_video("libx264", suffix), f"clip{other_suffix}")
    result = predict(path, every=24)
    assert (result.images, result.unreadable) == (3, 0)


def test_raw_bitstream_has_no_timestamps(create_video):
    assert {frame.timestamp for frame in read_frames(create_video("libx264", ".h264"))} == {None}


@pytest.mark.parametrize("length_mode", ["sized", "chunked", "unframed"])
@pytest.mark.parametrize(("codec", "suffix"), [("mjpeg", ".avi"), *(("libx264", s) for s in (".ts", ".mkv", ".mp4"))])
def test_http_stream_gives_an_error_only_if_it_drops(create_video, server, codec, suffix, length_mode):
    shutil.copy(create_video(codec, suffix), ".")
    *frames, failure = read_frames(f"http://{server}/{length_mode}/60/clip{suffix}")
    assert len(frames) > 20 and get_contents(frames) == list(range(len(frames)))
    assert f"stopped after {len(frames)} " in str(failure.content)
    if (suffix, length_mode) != (".ts", "unframed"):  # whose end looks like a dropped connection
        frames = read_frames(f"http://{server}/{length_mode}/100/clip{suffix}")
        assert get_contents(frames) == list(range(FRAME_COUNT))


def test_endless_stream_continues_after_damage(create_video, server):
    name = write_damaged_copy(create_video("libx264", ".ts"), 0.5)
    frames = read_frames(f"http://{server}/chunked/100/{name}")
    assert_true_numbers(frames)
    assert None in get_contents(frames) and get_contents(frames)[-1] == FRAME_COUNT - 1


def test_http_snapshot_is_one_frame(server):
    Image.fromarray(draw_number(5)).save("snapshot.jpg")
    for length_mode in ("sized", "unframed"):
        assert get_contents(read_frames(f"http://{server}/{length_mode}/100/snapshot.jpg")) == [5]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://admin:1234#x@box/live", "rtsp://box"),
        ("rtsp://admin:p@ss:w@box:554/live?token=secret", "rtsp://box:554"),
        ("rtsp://admin:pa/s?s#@box/live", "rtsp://box"),
        ("rtsp://admin:pw@[::1]:554/live", "rtsp://[::1]:554"),
        ("http://10.0.0.7:81/video?user=me@example.com", "http://10.0.0.7:81"),
        ("rtsp://admin:1234/x@box", "rtsp://redacted"),
        ("rtsp://admin:1234?x@box", "rtsp://redacted"),
        ("rtsp://admin:p@ss/word@box/live", "rtsp://redacted"),
        ("rtsp://admin:pa/ss@box/live?token=a@b", "rtsp://redacted"),
        ("http://box/video?password=p@ss", "http://redacted"),
        ("rtsp://admin:secret", "rtsp://redacted"),
        ("rstp://admin:secret@box/live", "rstp://box"),
    ],
)
def test_stream_name_contains_no_credential(url, expected):
    video = Video.from_source(url)
    assert video.name == expected
    assert "admin" not in repr(video)


def test_credentials_reach_no_row_log_or_file_name(clip, server, capfd, caplog):
    caplog.set_level(logging.NOTSET)
    address = f"http://admin:secret#/?secret@{server}/sized/100/{clip}?token=secret"
    assert predict(address, out="rows.csv", annotate="copies").images == 20
    error = predict(address.replace(clip, "none")).first_error
    assert "404" in error
    output = Path("rows.csv").read_text() + error + str(os.listdir("copies"))  # noqa: PTH208
    output += capfd.readouterr().err + caplog.text
    assert "secret" not in output and "admin" not in output


def test_interrupted_stream_gives_a_complete_table(clip, server):
    address = f"http://{server}/sized/100/{clip}"
    assert predict(address, out="rows.csv", progress=interrupt_at("Predicting", 5)).images == 5
    assert f"http://{server}#4,4," in Path("rows.csv").read_text()
    with pytest.raises(UsageError, match="only source"):
        predict([address, clip])


def test_failed_live_run_keeps_its_rows_on_restart(clip, server):
    def fail_at_third_frame(stage, done, total):
        assert done < 3

    address = f"http://{server}/sized/100/{clip}"
    with pytest.raises(AssertionError):
        predict(address, out="rows.csv", progress=fail_at_third_frame)
    assert predict(address, out="rows.csv", limit=2).resumed == 3
    assert [row["label"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())] == [*"01201"]


def test_camera_frames_end_with_an_error(clip, monkeypatch):
    capture = cv2.VideoCapture(clip)
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: capture)
    *rows, failure = predict("camera:0", every=7).predictions
    assert [(row.path, row.label) for row in rows] == [(f"camera:0#{n}", str(n % 10)) for n in (0, 7, 14)]
    assert "stopped after 20 frames" in failure.error


def test_full_disk_is_reported_for_an_annotated_video(clip, monkeypatch):
    Path("full.mp4").symlink_to("/dev/full")
    monkeypatch.setattr("sista_edge.runtime.infer.annotate.Annotator._create_output_path", lambda *_: Path("full.mp4"))
    with pytest.raises(SistaError, match=r"full\.mp4: No space left"):
        predict(clip, annotate="copies")


def test_importing_predict_does_not_import_pyav():
    code = "import sys, sista_edge.commands.predict; assert 'av' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_table_has_timestamps_and_resumes_after_it_is_copied(create_video):
    clip = create_video("libx264", ".mp4", VARIABLE_TICKS)
    predict(clip, out="original.csv", limit=10)
    shutil.copyfile("original.csv", "rows.csv")
    assert predict(clip, out="rows.csv", resume=True).resumed == 10
    rows = csv.DictReader(Path("rows.csv").read_text().splitlines())
    assert [float(row["timestamp"]) for row in rows] == pytest.approx([tick / 25 for tick in VARIABLE_TICKS])


def test_resumed_table_keeps_its_columns(create_video, shot):
    predict(shot, out="rows.csv")
    assert predict([shot, create_video("mjpeg", ".avi")], out="rows.csv", resume=True).resumed == 1
    assert Path("rows.csv").read_text().startswith("path,label,confidence,error\n")
