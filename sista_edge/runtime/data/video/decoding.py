"""Decodes video packets, and records which of them are damaged."""

import math
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import av
import av.logging
import numpy as np
from av.video.reformatter import VideoReformatter

from sista_edge.runtime.data.decoding import MAX_PIXELS, Pixels
from sista_edge.runtime.data.video import VideoError
from sista_edge.runtime.data.video.demuxing import Demuxer, VideoPacket

MAX_REORDER_DISTANCE = 32  # in packets; encoders put at most 16 B-frames in a row
USUAL_B_FRAME_COUNT = 2  # after an MPEG-2 keyframe
MAX_PLACEHOLDER_SIZE = 8  # in bytes, of an MPEG-4 packet that repeats the previous frame
# These codecs allow a long run of zeros only before a start code, yet often decode one without an error.
START_CODE_CODECS = ("h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4")
ZERO_RUN = bytes(64)
JPEG_END_MARKER = b"\xff\xd9"
SILENCE_LOGS = {"log_level_offset": "64"}


@dataclass(eq=False)
class PacketRecord:
    """The outcome of decoding one packet."""

    index: int  # in decoding order
    pts: int | None = None
    is_keyframe: bool = False
    is_hidden: bool = False  # it yields no frame even in an intact video
    is_leading: bool = False  # shown before the first keyframe, so its references may precede the video
    has_stored_pts: bool = False  # and not one that FFmpeg interpolated
    follows_gap: bool = False
    is_damaged: bool = False
    has_frame: bool = False

    @property
    def is_shown(self) -> bool:
        return self.has_frame or not (self.is_hidden or self.is_leading)

    @property
    def is_resolved(self) -> bool:
        return self.has_frame or self.is_damaged or not self.is_shown


class DecodedFrame(NamedTuple):
    frame: av.VideoFrame
    record: PacketRecord
    horizon: int  # index of the last packet decoded before it was output. No later packet is shown earlier


class Decoder:
    def __init__(self, demuxer: Demuxer) -> None:
        self.packet_count = 0
        self._demuxer = demuxer
        self._records: deque[PacketRecord] = deque()
        self._first_keyframe: PacketRecord | None = None
        self._previous_jpeg_size = math.inf  # finite only if that packet has no run of zeros
        self._context = demuxer.stream.cctx
        self._context.thread_type = "AUTO"
        self._context.copy_opaque = True
        # H.264 flags the frames that it conceals, and with `explode` would reject a camera's malformed SEI.
        strictness = {} if self._context.name == "h264" else {"err_detect": "explode"}
        self._context.options = {"max_pixels": str(MAX_PIXELS), **SILENCE_LOGS, **strictness}
        try:
            self._context.open()
        except av.FFmpegError as error:
            raise VideoError(f"gives no frames: {error.strerror}. {demuxer.hint}") from None
        # With frame threads, the result of a packet arrives `delay` packets later.
        self._delay = self._context.delay
        self._in_flight: deque[PacketRecord] = deque(maxlen=self._delay + 1)

    def decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield frames in presentation order, each once the records up to its `horizon` are final."""
        # A B-frame is output before the frame that it refers to, whose damage is not known until then.
        buffered: deque[DecodedFrame] = deque()
        for decoded in self._decode_packets():
            buffered.append(decoded)
            record = decoded.record
            self._mark_lost_packets(record.index if record.is_keyframe else record.index - MAX_REORDER_DISTANCE)
            while buffered and all(other.is_resolved for other in self._records if other.index <= buffered[0].horizon):
                yield buffered.popleft()
        self._mark_lost_packets(self.packet_count)
        yield from buffered

    def pop_records(self, last_index: int) -> list[PacketRecord]:
        count = sum(record.index <= last_index for record in self._records)
        return [self._records.popleft() for _ in range(count)]

    def _decode_packets(self) -> Iterator[DecodedFrame]:
        for packet, follows_gap in self._demuxer.read_packets():
            packet.opaque = self._add_record(packet, follows_gap)
            for frame in self._decode_packet(packet):
                yield self._record_frame(frame, self._in_flight[0].index)
        if self._demuxer.is_truncated:
            self._records.append(PacketRecord(self.packet_count, is_hidden=True, follows_gap=True))
        first_horizon = max(0, self.packet_count - self._delay)
        for horizon, frame in enumerate(self._decode_packet(None), first_horizon):
            yield self._record_frame(frame, horizon)

    def _mark_lost_packets(self, end_index: int) -> None:
        """Packets before `end_index` that have yielded no frame will not yield one."""
        for record in self._records:
            if record.index < end_index and not record.is_resolved:
                record.is_damaged = True

    def _add_record(self, packet: VideoPacket, follows_gap: bool) -> PacketRecord:
        record = PacketRecord(
            self.packet_count,
            packet.pts,
            is_keyframe=packet.is_keyframe,
            is_hidden=self._is_hidden(packet),
            is_leading=self._is_leading(packet),
            has_stored_pts=packet.pts is not None and packet.pos is not None,
            follows_gap=follows_gap,
            is_damaged=packet.is_corrupt or self._has_zeroed_data(packet),
        )
        if packet.is_keyframe and not self._first_keyframe:
            self._first_keyframe = record
        self.packet_count += 1
        self._records.append(record)
        self._in_flight.append(record)
        return record

    def _has_zeroed_data(self, packet: VideoPacket) -> bool:
        if self._context.name == "mjpeg":
            return self._has_zeroed_jpeg_marker(bytes(packet))
        if self._context.name not in START_CODE_CODECS:
            return False
        data = bytes(packet)
        start = data.find(ZERO_RUN)
        return start >= 0 and data[start:].lstrip(b"\0")[:1] not in (b"", b"\1")

    def _has_zeroed_jpeg_marker(self, data: bytes) -> bool:
        """A run of zeros alone is not damage: it may encode a uniform image, or be trailing padding."""
        unpadded = data.rstrip(b"\0")
        if data.endswith(ZERO_RUN) and JPEG_END_MARKER not in unpadded[-len(ZERO_RUN) :]:
            return True
        if self._demuxer.format_name != "mjpeg":
            return False
        # With no container, a frame that lost its start marker is merged into the previous packet.
        has_zero_run = ZERO_RUN in unpadded
        is_merged = has_zero_run and len(data) > 1.5 * self._previous_jpeg_size
        self._previous_jpeg_size = math.inf if has_zero_run else len(data)
        return is_merged

    def _is_hidden(self, packet: VideoPacket) -> bool:
        if packet.is_discard:  # by an edit list
            return True
        if self._context.name == "vp8":
            return not memoryview(packet)[0] & 0x10 and any(memoryview(packet)[:3])  # `show_frame` is unset
        if self._context.name == "mpeg4" and packet.size <= MAX_PLACEHOLDER_SIZE:
            return bytes(packet).startswith((b"\0\0\1\xb6", b"\x7f"))
        return False

    def _is_leading(self, packet: VideoPacket) -> bool:
        if not self._first_keyframe:
            return not packet.is_keyframe and not self._demuxer.is_indexed
        first_pts = self._first_keyframe.pts
        distance = self.packet_count - self._first_keyframe.index
        if first_pts is None or packet.pts is None:
            return distance <= USUAL_B_FRAME_COUNT and self._context.name == "mpeg2video"
        return packet.pts < first_pts and distance < MAX_REORDER_DISTANCE

    def _decode_packet(self, packet: VideoPacket | None) -> list[av.VideoFrame]:
        try:
            with av.logging.Capture():
                return self._context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            candidates = list(self._in_flight)
            # The error belongs to the oldest packet in flight or, during a flush, to any undecoded one.
            failed_records = candidates[-(self._delay or 1) :] if packet is None else candidates[:1]
            for record in failed_records:
                record.is_damaged |= not record.is_leading
            return []

    def _record_frame(self, frame: av.VideoFrame, horizon: int) -> DecodedFrame:
        record = frame.opaque
        assert isinstance(record, PacketRecord)
        record.has_frame = True
        record.is_damaged |= frame.is_corrupt
        if frame.interlaced_frame and self._context.name == "h264":
            for other in self._records:  # the second field may be coded as the next packet
                if other.index == record.index + 1 and not other.is_resolved:
                    other.is_hidden = True
        return DecodedFrame(frame, record, max(horizon, record.index))


def convert_to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> Pixels:
    """Return 8-bit RGB pixels, rotated and flipped as the frame's display matrix specifies."""
    try:
        pixels = reformatter.reformat(frame, format="rgb24").to_ndarray()
    except av.FFmpegError as error:
        raise VideoError(f"has pixels that cannot be converted to RGB: {error.strerror}.") from None
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # The pixel at (x, y) is displayed at (a·x + c·y, b·x + d·y).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        x_scale = a
        y_scale = d
        if abs(b) > abs(a):
            pixels = pixels.transpose(1, 0, 2)
            x_scale = c
            y_scale = b
        pixels = pixels[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1]
    return np.ascontiguousarray(pixels, np.uint8)
