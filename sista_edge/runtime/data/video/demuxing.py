"""The video packets of a file or stream, marked where the container has lost data."""

import logging
import ssl
import struct
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import cast

import av
import av.logging
import av.stream
from av.container import InputContainer

from sista_edge.runtime.data.decoding import MAX_PIXELS
from sista_edge.runtime.data.video import VideoError

type AnyPacket = av.Packet[av.stream.Stream]
type VideoPacket = av.Packet[av.VideoStream]
type MarkedPacket = tuple[VideoPacket, bool]
type LogEntry = tuple[int, str, str]  # level, component and message. A message may quote a password, so none is shown

NETWORK_TIMEOUT_SECONDS = 30.0
DEBIAN_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"
SEQUENTIAL_FLAGS = "-genpts"  # PyAV's default, `genpts`, generates timestamps that are wrong for B-frames
INDEXED_FLAGS = "-genpts+sortdts"  # reads an AVI through its index, so that damage cannot make the demuxer skip frames
FRAMED_FORMATS = ("mov", "matroska", "flv")  # these skip a packet only with an error in the log
TIMESTAMPED_FORMATS = (*FRAMED_FORMATS, "mpegts", "mpeg", "asf", "mxf", "nut", "ogg", "ivf", "hls", "rtsp")
CONTINUITY_MESSAGE = "Continuity check failed for pid "
RESYNC_MESSAGES = (CONTINUITY_MESSAGE, "edit unit sync lost")
NUT_SYNC_MESSAGE = "syncing from"  # also logged when an intact file is opened
LAST_HTTP_CHUNK_MESSAGE = "Last chunk received"
PARSER_DELAY = 2  # packets that may be buffered between a logged loss and the packet that follows it
MAX_PROBED_PACKET_COUNT = 300
MAX_HEADER_SIZE = 64  # in bytes, between two packets of a framed format or an AVI
ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


class Demuxer:
    def __init__(self, address: str, *, is_stream: bool) -> None:
        self.is_stream = is_stream
        self.hint = "Check the address and the connection." if is_stream else "Copy the file again."
        self.is_truncated = False  # final once `read_packets` has ended
        self.address = address  # may contain a password
        _enable_logging()
        self._open_container(INDEXED_FLAGS)
        if self.format_name == "avi" and not self.is_indexed and not is_stream:  # the index may be damaged
            self.close()
            self._open_container(SEQUENTIAL_FLAGS)

    def close(self) -> None:
        with av.logging.Capture():
            self._container.close()

    def get_declared_frame_count(self) -> int:
        """Return 0 if the container declares none. Frames that an edit list hides are not counted."""
        if self.is_indexed:
            return sum(not entry.is_discard for entry in self.stream.index_entries)
        if self.format_name == "avi":  # `frames` counts ticks of the time base
            return round(self.stream.frames * float(self.stream.time_base) * self.frame_rate)
        return self.stream.frames

    def estimate_frame_count(self) -> int:
        seconds = (self._container.duration or 0) / av.time_base
        return self.get_declared_frame_count() or max(0, round(seconds * self.frame_rate))

    def read_packets(self) -> Iterator[MarkedPacket]:
        """Yield each video packet in decoding order, and whether data was skipped before it."""
        packets = self._read_video_packets()
        if self.is_endless:  # looking ahead would delay a camera's frames
            yield from packets
            return
        # Damage usually starts inside the packet before a gap, and a decoder may not notice it.
        buffered: deque[MarkedPacket] = deque()
        for packet, follows_gap in packets:
            if buffered and follows_gap:
                buffered[-1][0].is_corrupt = True
            elif buffered and self._is_recording_start(packet, buffered[-1][0]):
                for earlier, _ in buffered:  # the continuity counter restarted, but nothing was lost
                    earlier.is_corrupt = False
            buffered.append((packet, follows_gap))
            if len(buffered) > PARSER_DELAY:
                yield buffered.popleft()
        if buffered and self.is_truncated:
            last_packet = buffered[-1][0]
            has_declared_size = self.is_framed or self.format_name == "avi"
            last_packet.is_corrupt |= not has_declared_size or bytes(last_packet).endswith(bytes(8))
        yield from buffered

    def _is_recording_start(self, packet: VideoPacket, previous: VideoPacket) -> bool:
        if self.format_name != "mpegts" or packet.dts is None or previous.dts is None:
            return False
        return packet.is_keyframe and packet.dts < previous.dts

    def _read_video_packets(self) -> Iterator[MarkedPacket]:
        packets = self._container.demux()
        has_read_error = False
        try:
            while (packet := self._read_packet(packets)) is not None:
                follows_gap = self._loss_detector.check_packet(packet)
                # An empty packet repeats the previous frame, and would flush the decoder.
                if packet.size and packet.stream_index == self.stream.index:
                    yield cast(VideoPacket, packet), follows_gap and not self.is_indexed
        except av.FFmpegError:
            has_read_error = True
        if self.is_indexed:
            self.is_truncated = self._loss_detector.packet_count < len(self.stream.index_entries)
        else:
            self.is_truncated = self._loss_detector.is_end_missing(has_read_error)

    def _read_packet(self, packets: Iterator[AnyPacket]) -> AnyPacket | None:
        with av.logging.Capture() as logs:
            try:
                return next(packets, None)
            finally:
                self._loss_detector.scan_logs(logs)

    def _open_container(self, flags: str) -> None:
        # With keep-alive, FFmpeg does not log the last chunk of an HTTP response.
        options = {"fflags": flags, "rtsp_flags": "prefer_tcp", "multiple_requests": "0"}
        if self.is_stream and (ca_file := _find_ca_file()):
            options["ca_file"] = ca_file
        timeout = NETWORK_TIMEOUT_SECONDS if self.is_stream else None
        with av.logging.Capture() as logs:
            try:
                self._container = av.open(self.address, options=options, timeout=timeout)
            except av.FFmpegError as error:  # `str(error)` would quote the address
                reason = "the connection timed out" if isinstance(error, av.ExitError) else error.strerror
                raise VideoError(f"gives no frames: {reason}. {self.hint}") from None
            except ValueError:
                raise VideoError("gives no frames: its address has an invalid character.") from None
        try:
            self.stream = self._select_stream()
        except VideoError:
            self.close()
            raise
        self._loss_detector = _LossDetector(self._container, self.stream, logs, is_stream=self.is_stream)
        self.format_name = self._loss_detector.format_name
        self.is_endless = self._loss_detector.is_endless
        self.frame_rate = float(self.stream.guessed_rate or 0)
        self.has_timestamps = not self._container.format.flags & av.format.Flags.no_timestamps.value
        self.stores_timestamps = self.format_name in TIMESTAMPED_FORMATS  # so they remain true after a gap
        self.is_indexed = self._has_complete_index()
        # Each frame arrives as a packet, damaged or not, unless `read_packets` reports a gap.
        self.is_framed = self.is_indexed or self.format_name in FRAMED_FORMATS

    def _select_stream(self) -> av.VideoStream:
        cover_art = av.stream.Disposition.attached_pic
        stream = next((track for track in self._container.streams.video if not track.disposition & cover_art), None)
        if stream is None or stream.cctx is None:
            raise VideoError("gives no frames: it has no video track in a supported codec.")
        if stream.cctx.width * stream.cctx.height > MAX_PIXELS:
            raise VideoError(f"has frames of over {MAX_PIXELS // 10**6} megapixels. Downscale it.")
        return stream

    def _has_complete_index(self) -> bool:
        entries = self.stream.index_entries
        if not entries or not self.stream.frames:
            return False
        if self.format_name != "avi":
            return self.format_name == "mov"
        # Without an index, `entries` lists the packets that probing has read. Empty chunks have no entry.
        ticks_per_frame = 1 / (float(self.stream.time_base) * (self.frame_rate or 1))
        return self.stream.frames <= entries[len(entries) - 1].timestamp + round(ticks_per_frame)


class _LossDetector:
    """Finds where a demuxer skipped data or ended early, which FFmpeg mostly reports only in its log.

    A jump in the timestamps is never a loss by itself, because the frame rate may vary.
    """

    def __init__(
        self, container: InputContainer, stream: av.VideoStream, probe_logs: list[LogEntry], *, is_stream: bool
    ) -> None:
        self.format_name = container.format.name.partition(",")[0]
        self.packet_count = 0  # of the video track
        self._total_packet_count = 0
        self._container = container
        self._stream = stream
        self._is_stream = is_stream
        with av.logging.Capture():
            self._size = container.size
        self.is_endless = is_stream and not (self._size or container.duration)
        self._interval = 1 / float(stream.guessed_rate or 1)
        self._end_time = 0.0  # in seconds, over all tracks
        self._end_offset = 0  # in bytes, over all tracks
        self._previous_time: float | None = None
        self._max_step = self._interval
        self._has_error = False
        self._is_last_packet_partial = False
        self._has_last_http_chunk = False
        # Values of `packet_count` at which each expires.
        self._warning_end = 0
        self._corruption_end = 0
        self.scan_logs(probe_logs)
        # Probing buffers packets, so its messages do not show which packet they concern.
        # MP4 reads no packet to probe, and a seekable MPEG-TS is read again from its start.
        has_resync = any(message.startswith(RESYNC_MESSAGES) for _, _, message in probe_logs)
        is_buffered = self.format_name != "mov" and container.duration_estimation_method != "pts"
        self._has_probe_error = is_buffered and (self._has_error or has_resync)
        self._has_error = False
        self._warning_end = 0
        self._corruption_end = 0

    def scan_logs(self, logs: list[LogEntry]) -> None:
        for level, component, message in logs:
            self._has_last_http_chunk |= message.startswith(LAST_HTTP_CHUNK_MESSAGE)
            if component != self._container.format.name:
                continue
            self._has_error |= level <= av.logging.ERROR
            if level <= av.logging.WARNING or message.startswith((*RESYNC_MESSAGES, NUT_SYNC_MESSAGE)):
                self._warning_end = self.packet_count + PARSER_DELAY + 1
            if message.startswith(f"{CONTINUITY_MESSAGE}{self._stream.id} "):
                self._corruption_end = self.packet_count + PARSER_DELAY

    def check_packet(self, packet: AnyPacket) -> bool:
        """Return whether `packet` is a video packet that follows skipped data. May set its `is_corrupt`."""
        if not packet.size and packet.dts is None:  # PyAV's flush packet
            return False
        time_base = float(packet.time_base)
        time = None if packet.dts is None else packet.dts * time_base
        is_video = packet.stream_index == self._stream.index
        step = 0.0
        if is_video and time is not None and self._previous_time is not None:
            step = time - self._previous_time
        has_time_jump = step > 1.5 * self._interval
        self._has_error |= has_time_jump and self.packet_count < self._warning_end
        self._has_error |= self._is_at_probe_error(packet, has_time_jump)
        self._has_error |= self._is_after_unlogged_resync(packet, has_time_jump)
        end_ticks = (packet.pts or packet.dts or 0) + (packet.duration or 0)
        self._end_time = max(self._end_time, end_ticks * time_base)
        self._end_offset = max(self._end_offset, (packet.pos or 0) + packet.size)
        self._is_last_packet_partial = packet.is_corrupt
        self._total_packet_count += 1
        if not is_video:
            return False
        packet.is_corrupt |= self.packet_count < self._corruption_end  # the parser drops the demuxer's flag
        self.packet_count += 1
        self._previous_time = time
        self._max_step = max(self._max_step, step)
        follows_gap = self._has_error
        self._has_error = False
        return follows_gap

    def is_end_missing(self, has_read_error: bool) -> bool:
        if self._has_error or self._is_last_packet_partial:
            return True
        if self.is_endless:
            is_snapshot = self.packet_count == 1
            return not (is_snapshot or self._has_last_http_chunk)
        if self.format_name == "avi":  # FFmpeg scales an AVI's duration to its size, but not `frames`
            declared_seconds = self._stream.frames * float(self._stream.time_base)
            return declared_seconds - self._end_time > 0.75 * self._interval
        missing_seconds = (self._container.duration or 0) / av.time_base - self._end_time
        if not self._size:  # an HTTP response of unknown size ends with a read error even if it is complete
            return missing_seconds > 1.5 * self._max_step and not self._has_last_http_chunk
        if has_read_error:
            return True
        if self.format_name == "mov":  # fragmented: a damaged header hides all later fragments
            max_trailer_size = 1024 + 24 * self._total_packet_count  # the index has an entry per fragment
            return self._size - self._end_offset > max_trailer_size
        if self.format_name == "mpegts":
            return all(self._size % packet_size for packet_size in (188, 192, 204))
        if self.format_name == "asf" and not self._is_stream:
            file_size, _ = self._asf_sizes
            return self._size < file_size
        is_duration_exact = self.format_name in ("flv", "mxf") or self._has_probe_error
        return is_duration_exact and missing_seconds > 2.5 * self._max_step

    def _is_at_probe_error(self, packet: AnyPacket, has_time_jump: bool) -> bool:
        if not self._has_probe_error or self.packet_count > MAX_PROBED_PACKET_COUNT:
            return False
        if self.format_name == "avi":  # its timestamps only count the packets that are found
            return not self._end_offset
        if self.format_name not in FRAMED_FORMATS:
            return has_time_jump
        if not self._end_offset:  # the first packet, which is expected near time 0
            return (packet.pts or 0) * float(packet.time_base) > 2.5 * self._interval
        return (packet.pos or 0) - self._end_offset > MAX_HEADER_SIZE

    def _is_after_unlogged_resync(self, packet: AnyPacket, has_time_jump: bool) -> bool:
        """The AVI and ASF demuxers skip invalid headers without logging it."""
        skipped_size = (packet.pos or 0) - self._end_offset
        if self._is_stream or not self._end_offset or skipped_size <= MAX_HEADER_SIZE:
            return False
        if self.format_name == "avi":  # a valid chunk, such as `JUNK`, starts at an even offset
            return not self._read_file(self._end_offset + self._end_offset % 2, 2).isalnum()
        if self.format_name != "asf" or not has_time_jump:
            return False
        _, packet_size = self._asf_sizes
        return 0 < 1.5 * packet_size < skipped_size

    @cached_property
    def _asf_sizes(self) -> tuple[int, int]:
        """The file size and the data packet size in the header, or zeros."""
        properties = self._read_file(0, 65536).partition(ASF_FILE_PROPERTIES_GUID)[2]
        file_size, flags, packet_size = struct.unpack_from("<24xQ40xII", properties.ljust(80, b"\0"))
        is_broadcast = flags & 1  # whose file size is not valid
        return (0 if is_broadcast else file_size), packet_size

    def _read_file(self, offset: int, size: int) -> bytes:
        try:
            with Path(self._container.name).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError:  # the file was removed after it was opened
            return b""


def _find_ca_file() -> str | None:
    """PyAV's wheel looks for trusted certificates only at Red Hat's path, and ignores `SSL_CERT_FILE`."""
    candidates = (ssl.get_default_verify_paths().cafile, DEBIAN_CA_FILE)
    return next((path for path in candidates if path and Path(path).is_file()), None)


def _enable_logging() -> None:
    """Some losses are logged only at debug level. The level is process-wide, so it is never restored."""
    current_level = av.logging.get_level()
    if current_level is None:  # messages outside a capture stay silent, as they are by default
        logging.getLogger("libav").addHandler(logging.NullHandler())
        logging.getLogger("libav").propagate = False
    av.logging.set_level(max(av.logging.DEBUG, current_level or 0))
    av.logging.set_skip_repeated(False)
