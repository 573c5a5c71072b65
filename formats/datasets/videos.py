"""Lists of videos, each of which is a folder of numbered frames."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...errors import CupressoError
from ...files import StrPath
from ..images import Channels, Pixels, decode_image, resize
from .lists import ListedFiles, numbered_lines, whole_number

C3D_FRAME_NAMES = "%06d.jpg"
ONLY_FOLDERS = "Video files are not decoded. Extract their frames into folders, as with ffmpeg."


@dataclass(frozen=True, slots=True)
class ListedVideo:
    folder: str
    number: int  # of its first frame, or of all its frames, as the layer's settings say
    label: int
    line: int


def read_video_list(path: StrPath) -> list[ListedVideo]:
    """Read lines that each hold a folder, whose name may contain spaces, a number and a label."""
    videos = []
    for line, text in numbered_lines(path, "a list of videos"):
        folder, *words = text.rsplit(maxsplit=2)
        numbers = [number for number in map(whole_number, words) if number is not None]
        if len(numbers) != 2 or numbers[0] < 0:
            raise CupressoError(
                f"{path}:{line}: expected a folder, a frame's number or a count of frames, and a "
                f'label, separated by spaces, but found "{text[:200]}".'
            )
        videos.append(ListedVideo(folder, numbers[0], numbers[1], line))
    return videos


class FrameReader:
    """Reads the frames of listed videos, and resizes them if `size` is not (0, 0)."""

    def __init__(self, root: str, list_path: str, size: tuple[int, int]) -> None:
        self._root, self._files, self._size = root, ListedFiles(root, list_path), size

    def read(self, video: ListedVideo, names: Iterable[str], channels: Channels) -> Pixels:
        """Return the named frames as (frames, C, H, W). The caller adds the line to an error."""
        if os.path.isfile(self._root + video.folder):
            raise CupressoError(f"{video.folder} is a file. {ONLY_FOLDERS}")
        frames: list[Pixels] = []
        for name in names:
            path = f"{video.folder.removesuffix('/')}/{name}"
            frame = decode_image(self._files.read(path), channels, path)
            frames.append(resize(frame, *self._size) if all(self._size) else frame)
            if frames[-1].shape != frames[0].shape:
                raise CupressoError(
                    f"{path} has shape {frame.shape}, but an earlier frame has {frames[0].shape}. "
                    "Set new_height and new_width."
                )
        return np.stack(frames)
