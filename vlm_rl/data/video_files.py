"""A video file's header, and the frames that are used, upright."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from PIL.Image import Image, Transpose

from vlm_rl.data.images import MAX_PIXELS
from vlm_rl.errors import BadRow
from vlm_rl.types import VideoInfo

MAX_SECONDS = 3600

# No playlist, which would have FFmpeg open whatever it names.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng,ivf,yuv4mpegpipe"
_UPRIGHT = {90: Transpose.ROTATE_90, 180: Transpose.ROTATE_180, 270: Transpose.ROTATE_270}


class VideoFile:
    """Frames are numbered in the order shown. Counting them reads every packet, and decodes only the first."""

    def __init__(self, container: Any, name: str) -> None:
        self._container, self._name = container, name
        if not (
            streams := [one for one in container.streams.video if not one.disposition.attached_pic & one.disposition]
        ):
            raise BadRow(f"{name} has no picture: replace it")
        self._stream = stream = streams[0]
        self._refuse_beyond((container.duration or 0) / 1e6)
        if stream.width * stream.height > MAX_PIXELS:
            raise BadRow(f"{name} has more than {MAX_PIXELS:,} pixels a frame: scale it down")
        times, keys, packets, first = list[Any](), list[Any](), 0, None
        for packet in container.demux(stream):
            first = first or next(iter(packet.decode()), None)
            packets += bool(packet.size)
            if packet.is_corrupt:
                raise BadRow(f"{name} is damaged or cut short: replace it")
            times += [packet.pts] * bool(packet.size and not packet.is_discard)
            keys += [packet.pts] * bool(packet.size and packet.is_keyframe)
        if first is None or not times:
            raise BadRow(f"{name} has no frames: replace it")
        # An edit list may leave frames out, but then their packets are not at the end of the file.
        if self._promised() > len(times) + max(2, len(times) // 50) and packets < (stream.frames or packets + 1):
            raise BadRow(f"{name} is cut short, after {len(times):,} of {self._promised():,} frames: replace it")
        # Some containers, such as AVI, do not say when a frame is shown. Their frames are counted from the start.
        self._can_seek = None not in times and len(set(times)) == len(times) and container.format.name != "avi"
        self._times, self._keys = (sorted(times), sorted(keys)) if self._can_seek else ([], [])
        self._turn = _UPRIGHT.get(round(first.rotation) % 360)
        size = (first.height, first.width) if round(first.rotation) % 180 == 90 else (first.width, first.height)
        self.info = VideoInfo(len(times), float(stream.average_rate or stream.guessed_rate or 25), size)
        self._refuse_beyond(self.info.seconds)

    def frames(self, indices: Sequence[int]) -> Iterator[Image]:
        """`indices` never fall. Decoding skips to the key frame before each, where that is ahead."""
        decoded, place, frame = self._decoded_from(0), -1, None
        for index in indices:
            if self._can_seek and (key := self._key_before(index)) > place + 1:
                decoded = self._decoded_from(key)
            while place < index:
                if (found := next(decoded, None)) is None:
                    raise BadRow(f"{self._name} is damaged, and has no frame {index}: replace it")
                place, frame = found
            assert frame
            yield frame.to_image() if self._turn is None else frame.to_image().transpose(self._turn)

    def _promised(self) -> int:
        """By the header. One without a count of frames may still have their length of time."""
        stream = self._stream
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "0:0:0").split(":"))
        if self._container.format.name == "avi":  # which counts the frames that it repeats, too
            return 0
        return stream.frames or int(0.9 * (3600 * hours + 60 * minutes + seconds) * (stream.average_rate or 0))

    def _key_before(self, index: int) -> int:
        place = bisect_right(self._keys, self._times[index]) - 1
        return max(bisect_right(self._times, self._keys[place]) - 1, 0) if place >= 0 else 0

    def _decoded_from(self, key: int) -> Iterator[tuple[int, Any]]:
        """Each frame with its number, from `key` or earlier."""
        if not self._can_seek:
            self._container.seek(0)
            yield from enumerate(self._container.decode(self._stream))
            return
        # Some containers land after the time asked for, so each miss asks for an earlier one.
        for time in (self._times[key], self._times[self._key_before(max(key - 1, 0))], self._times[0] - 2**31):
            self._container.seek(time, stream=self._stream)
            frames = ((bisect_right(self._times, one.pts) - 1, one) for one in self._container.decode(self._stream))
            if (first := next(frames, None)) and first[0] <= key:
                yield first
                yield from frames
                return

    def _refuse_beyond(self, seconds: float) -> None:
        if seconds > MAX_SECONDS:
            raise BadRow(f"{self._name} lasts {seconds:,.0f} s, and the limit is {MAX_SECONDS:,}: cut it into clips")


@contextmanager
def opened(file: IO[bytes], name: str) -> Iterator[VideoFile]:
    """`name` is for messages."""
    import av

    try:
        with av.open(file, "r", options={"format_whitelist": _FORMATS}, metadata_errors="replace") as container:
            yield VideoFile(container, name)
    except (av.FFmpegError, OSError) as error:
        reason = error.strerror or error
        raise BadRow(f"{name} is damaged, or in no known format ({reason}): save it as MP4 or WebM") from None
