"""compute_volume_mean_from_list: C3D's mean clip of a list of folders of frames."""

import logging
from dataclasses import dataclass

import numpy as np

from ..engine.log import progress_bar
from ..errors import CupressoError
from ..formats.datasets.lists import whole_number
from ..formats.datasets.videos import C3D_FRAME_NAMES, FrameReader, ListedVideo, read_video_list
from ..formats.decoders import decode_all
from ..formats.images import Channels, Pixels
from ..formats.models.blobs import read_mean, write_mean
from ..formats.outputs import refuse_foreign_file
from .entry import run_tool
from .flags import parse_flags

logger = logging.getLogger(__name__)

_USAGE = (
    "Usage: compute_volume_mean_from_list LIST_FILE LENGTH HEIGHT WIDTH SAMPLING_RATE OUTPUT_FILE "
    "[EVERY_NTH_LINE]"
)
_CLIPS_AT_ONCE = 16


@dataclass(frozen=True)
class _Flags:
    pass


def main() -> int:
    return run_tool(_run)


def _run(argv: list[str]) -> None:
    _, words = parse_flags(_Flags, argv, _USAGE)
    if len(words) not in (6, 7):
        raise CupressoError(f"Expected 6 or 7 arguments, got {len(words)}. {_USAGE}")
    list_path, target = words[0], words[5]
    length, height, width, rate, every = map(_positive, [*words[1:5], *(words[6:] or ["1"])])
    refuse_foreign_file(target, "a mean file", lambda path: read_mean(path, may_be_clip=True).size)
    videos = read_video_list(list_path)[::every]
    reader = FrameReader("", list_path, (height, width))

    def read(video: ListedVideo) -> Pixels:
        names = (C3D_FRAME_NAMES % (video.number + n * rate) for n in range(length))
        try:
            return reader.read(video, names, Channels.COLOR)
        except CupressoError as error:
            raise CupressoError(f"{list_path}:{video.line}: {error}") from error

    total = np.zeros((), np.int64)
    with progress_bar(len(videos), unit=" clips") as bar:
        for start in range(0, len(videos), _CLIPS_AT_ONCE):
            clips = decode_all(read, videos[start : start + _CLIPS_AT_ONCE])
            total = total + np.sum(clips, axis=0, dtype=np.int64)
            bar.update(len(clips))
    write_mean(target, total.swapaxes(0, 1) / len(videos))
    logger.info("Wrote the mean of %d clips to %s", len(videos), target)


def _positive(word: str) -> int:
    number = whole_number(word)
    if number is None or number < 1:
        raise CupressoError(f'Expected a whole number above 0, but got "{word}". {_USAGE}')
    return number
