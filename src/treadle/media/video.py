"""Video files, through PyAV. Frames come out as uint8 (colours, height, width), just as pictures do."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.errors import InputError, brief
from treadle.media import images

if TYPE_CHECKING:
    import av

SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv"}
MAX_PIXELS = 8192 * 8192

# FFmpeg goes by a file's contents, and would follow a playlist to other files or to the network.
_ONLY_VIDEO = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv", "protocol_whitelist": "file"}


def is_video_file(path: Path) -> bool:
    """Whether the name is that of a video."""
    return path.suffix.lower() in SUFFIXES


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["av.VideoStream"]:
    import av

    # Before version 19, a title that is not UTF-8 keeps PyAV from opening the file.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # An absolute path, since FFmpeg takes the start of "12:30.mp4" for a protocol.
        with av.open(str(path.absolute()), container_options=_ONLY_VIDEO, **lenient) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise InputError(f"{path} holds no video that can be decoded. Convert it to H.264 in MP4.")
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield stream
    except av.FFmpegError as error:
        raise InputError(f"{path} cannot be read as a video ({brief(error)}). Copy or convert it again.") from None


def frame_rate(path: Path) -> float | None:
    """Frames a second, if the file says."""
    with _opened(path) as stream:
        rate = stream.average_rate or stream.guessed_rate
        return float(rate) if rate else None


def decoded(path: Path) -> Iterator["av.VideoFrame"]:
    """Each frame in turn. Damage, and an end before the one that the file's index names, are errors."""
    with _opened(path) as stream:
        packets = frames = 0
        for packet in stream.container.demux(stream):  # type: ignore[attr-defined]
            packets += 1
            for frame in packet.decode():
                if frame.is_corrupt:
                    raise InputError(f"{path} is damaged at frame {frames}. Copy or convert it again.")
                frames += 1
                yield frame
        # Only MP4's count is one of packets. AVI's is of ticks, which need not all have a frame.
        indexed = len(stream.index_entries) if "mp4" in stream.container.format.name else 0
        if not frames or packets <= indexed:  # The last packet is an empty one that flushes the decoder.
            raise InputError(f"{path} is cut short after {frames:,} frames. Copy or convert it again.")


def upright_size(frame: "av.VideoFrame") -> tuple[int, int]:
    """Height and width."""
    return (frame.width, frame.height) if round(frame.rotation / 90) % 2 else (frame.height, frame.width)


def to_pixels(frame: "av.VideoFrame", shape: images.Shape) -> np.ndarray:
    """The frame turned upright and stretched to `shape`."""
    side = 2 * max(shape[1:])  # FFmpeg does the bulk of the shrinking, as a JPEG's draft mode does.
    rgb = frame.to_ndarray(
        format="rgb24", height=min(frame.height, side), width=min(frame.width, side), interpolation="AREA"
    )
    return images.reshape(np.rot90(rgb, round(frame.rotation / 90)).transpose(2, 0, 1)[None], shape)[0]


def write_video(path: Path, frames: np.ndarray, rate: int = 25) -> None:
    """Encode uint8 (N, colours, H, W), of even height and width, as H.264."""
    import av

    with av.open(str(path.absolute()), "w") as container:
        height, width = frames.shape[2:]
        stream = container.add_stream("libx264", rate, {"crf": "18", "preset": "veryfast"}, height=height, width=width)
        for frame in frames:
            rgb = np.ascontiguousarray(np.broadcast_to(frame, (3, *frame.shape[1:])).transpose(1, 2, 0))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        container.mux(stream.encode())
