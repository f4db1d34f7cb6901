"""Gives each frame the number that it has in the intact video, and a timestamp."""

import time
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median

import av

from sista_edge.runtime.data.video import VideoError
from sista_edge.runtime.data.video.decoding import Decoder, PacketRecord
from sista_edge.runtime.data.video.demuxing import Demuxer

type NumberedFrame = tuple[int, float | None, av.VideoFrame | None]  # number, seconds, and the frame or None if lost

MAX_IRREGULAR_STEPS_PER_GAP = 4  # a gap also removes B-frames on either side of it
JITTER_TOLERANCE = 0.3  # as a fraction of the frame interval
MAX_UNREPORTED_FRAME_COUNT = 100  # a camera may send no further keyframe
MAX_LOST_FRAME_COUNT = 100_000  # a longer gap is taken for a damaged timestamp


class FrameNumberer:
    """Counts intact frames. Across damage, counts packets if none can be missing, or else measures time."""

    def __init__(self, demuxer: Demuxer) -> None:
        self._demuxer = demuxer
        self._clock = _Clock(demuxer)
        self._next_number = 0
        self._unnumbered: set[PacketRecord] = set()
        self._rejected: set[PacketRecord] = set()  # whose frames were output since the last intact frame
        # Since the last intact frame.
        self._has_damage = False
        self._has_gap = False
        self._is_start_lost = False  # so the time of frame 0 is unknown
        self._damage_index = -1.0  # of the latest damaged packet. A gap lies halfway between two indices

    def read_frames(self) -> Iterator[NumberedFrame]:
        """A frame is intact if no packet is damaged or lost between its keyframe and its `horizon`."""
        decoder = Decoder(self._demuxer)
        keyframe_index = 0
        for frame, record, horizon in decoder.decode_frames():
            self._add_records(decoder.pop_records(horizon))
            if record.is_keyframe:
                keyframe_index = record.index
            if self._damage_index >= keyframe_index or self._needs_stored_pts(record):
                yield from self._reject_frame(record)
                continue
            if self._has_damage:
                yield from self._emit_lost_frames(self._count_lost_frames(frame, record))
            self._unnumbered.discard(record)
            yield self._next_number, self._clock.record_frame(frame, self._next_number), frame
            self._next_number += 1
        self._add_records(decoder.pop_records(decoder.packet_count))
        yield from self._finish_video()

    def _add_records(self, records: list[PacketRecord]) -> None:
        for record in records:
            if record.is_shown:
                self._unnumbered.add(record)
            if record.is_damaged or record.follows_gap:
                self._damage_index = record.index if record.is_damaged else record.index - 0.5
            self._has_damage |= (record.is_damaged and record.is_shown) or record.follows_gap
            self._has_gap |= record.follows_gap
            self._is_start_lost |= record.follows_gap and record.index == 0

    def _reject_frame(self, record: PacketRecord) -> Iterator[NumberedFrame]:
        self._has_damage = True
        self._rejected.add(record)
        if self._demuxer.is_endless and len(self._rejected) >= MAX_UNREPORTED_FRAME_COUNT:
            self._unnumbered -= self._rejected
            yield from self._emit_lost_frames(len(self._rejected))
            self._has_damage = True

    def _can_count_packets(self) -> bool:
        return self._demuxer.is_framed and not self._has_gap

    def _needs_stored_pts(self, record: PacketRecord) -> bool:
        needs_time = self._has_damage and not self._can_count_packets() and not self._demuxer.is_endless
        return needs_time and self._demuxer.stores_timestamps and not record.has_stored_pts

    def _count_lost_frames(self, frame: av.VideoFrame, record: PacketRecord) -> int:
        """Count the frames between the last intact frame and `frame`, which is the next."""
        lost_records = {other for other in self._unnumbered if self._is_shown_before(other, record)}
        self._unnumbered -= lost_records
        if self._can_count_packets():
            return len(lost_records)
        can_use_time = self._demuxer.stores_timestamps and not self._is_start_lost
        number = self._clock.compute_number(frame) if can_use_time else None
        if number is not None and 0 <= number - self._next_number <= MAX_LOST_FRAME_COUNT:
            return number - self._next_number
        if self._demuxer.is_endless or self._clock.has_restarted(frame):
            return max(1, len(lost_records))
        raise VideoError(
            f"is damaged after {self._next_number} frames, and the later frames cannot be numbered, because "
            "its timestamps do not show how many are lost. Re-encode it with ffmpeg to read them."
        )

    def _is_shown_before(self, other: PacketRecord, record: PacketRecord) -> bool:
        if other.has_frame:
            return other in self._rejected
        if other.pts is None or record.pts is None:
            return other.index < record.index
        return other.pts < record.pts

    def _emit_lost_frames(self, lost_count: int) -> Iterator[NumberedFrame]:
        yield from ((self._next_number + offset, None, None) for offset in range(lost_count))
        self._next_number += lost_count
        self._has_damage = False
        self._has_gap = False
        self._rejected.clear()

    def _finish_video(self) -> Iterator[NumberedFrame]:
        demuxer = self._demuxer
        frame_count = self._next_number
        if not frame_count:
            raise VideoError(f"gives no frames. {demuxer.hint}")
        if demuxer.is_truncated:
            declared_count = demuxer.get_declared_frame_count()
            total = f" of its {declared_count}" if declared_count > frame_count else ""
            verb = "stopped" if demuxer.is_stream else "is truncated or damaged"
            raise VideoError(f"{verb} after {frame_count}{total} frames. {demuxer.hint}")
        if self._has_damage and not self._can_count_packets():
            raise VideoError(f"is damaged from frame {frame_count} to its end. {demuxer.hint}")
        if self._has_damage:
            yield from self._emit_lost_frames(len(self._unnumbered))


class _Clock:
    """Converts presentation times to seconds since frame 0, and to frame numbers."""

    def __init__(self, demuxer: Demuxer) -> None:
        self._demuxer = demuxer
        self._time_base = float(demuxer.stream.time_base)
        self._nominal_interval = 1 / demuxer.frame_rate if demuxer.frame_rate else 0.0
        self._origin: float | None = None
        self._number = 0  # of the last intact frame
        self._seconds = 0.0  # its timestamp

    def record_frame(self, frame: av.VideoFrame, number: int) -> float | None:
        """Record the intact frame `number`, and return its timestamp."""
        if not self._demuxer.has_timestamps and not self._demuxer.is_stream:
            return None
        seconds = self._seconds + (number - self._number) * self._nominal_interval
        if (presentation_time := self._get_presentation_time(frame)) is not None:
            if self._origin is None or self.has_restarted(frame):
                self._origin = presentation_time - seconds
            seconds = presentation_time - self._origin
        self._number = number
        self._seconds = seconds
        return round(seconds, 6)

    def has_restarted(self, frame: av.VideoFrame) -> bool:
        """Whether time has gone backward, as it does where two recordings were concatenated."""
        presentation_time = self._get_presentation_time(frame)
        if presentation_time is None or self._origin is None:
            return False
        return presentation_time - self._origin < self._seconds - self._time_base

    def compute_number(self, frame: av.VideoFrame) -> int | None:
        """Return the number that `frame` has at a constant frame rate, or None if the rate varies."""
        presentation_time = self._get_presentation_time(frame)
        origin = self._convert_ticks(self._demuxer.stream.start_time) if self._origin is None else self._origin
        if presentation_time is None or origin is None or not (interval := self._constant_interval):
            return None
        distance = (presentation_time - origin - self._seconds) / interval
        return self._number + round(distance) if abs(distance - round(distance)) <= JITTER_TOLERANCE else None

    @cached_property
    def _constant_interval(self) -> float | None:
        """The frame interval in seconds, from a second pass over the packets, or None if it varies."""
        if self._demuxer.is_endless:
            return self._nominal_interval
        times: list[float] = []
        gap_count = 0
        with closing(Demuxer(self._demuxer.address, is_stream=self._demuxer.is_stream)) as demuxer:
            for packet, follows_gap in demuxer.read_packets():
                gap_count += follows_gap
                if packet.dts is not None:
                    times.append(packet.dts * self._time_base)
                elif times:
                    times.append(times[-1] + self._nominal_interval)
        steps = [later - earlier for earlier, later in pairwise(times)]
        typical_step = median(steps or [0.0])
        regular_steps = [step for step in steps if abs(step - typical_step) < JITTER_TOLERANCE * typical_step]
        max_irregular_count = min(MAX_IRREGULAR_STEPS_PER_GAP * max(1, gap_count), len(steps) / 5)
        is_constant = regular_steps and len(steps) - len(regular_steps) <= max_irregular_count
        return fmean(regular_steps) if is_constant else None

    def _get_presentation_time(self, frame: av.VideoFrame) -> float | None:
        return self._convert_ticks(frame.best_effort_timestamp) if self._demuxer.has_timestamps else time.monotonic()

    def _convert_ticks(self, ticks: int | None) -> float | None:
        return None if ticks is None else ticks * self._time_base
