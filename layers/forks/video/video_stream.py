"""The base of layers that read a list of videos. A video's frames travel as an image's channels."""

import logging
from functools import partial

import numpy as np

from ....formats.datasets.lists import fingerprint
from ....formats.datasets.videos import FrameReader, ListedVideo, read_video_list
from ....formats.decoders import decode_all
from ....formats.images import Pixels
from ...data.image_stream import ImageStream, Labelled
from ...data.stream import Position

log = logging.getLogger(__name__)


class VideoStream(ImageStream):
    block = "video_data_param"
    settings = (block, "transform_param")

    def check_settings(self) -> None:
        """Check the settings that only this type of layer reads."""

    def usable(self, videos: list[ListedVideo]) -> list[ListedVideo]:
        """Return those of the listed videos that the layer takes."""
        return videos

    def sample(self, video: ListedVideo, generator: np.random.Generator) -> Pixels:
        """Return one example of the video, as (planes, H, W)."""
        raise NotImplementedError

    def open(self) -> None:
        self.param = param = self.spec.video_data_param
        size = self.size_setting(self.block, "new")
        for name in ("new_length", "sampling_rate", "num_segments"):
            if not getattr(param, name):
                raise self.error(f"{name} must be at least 1.", self.block, name)
        self.checked_shape((param.num_segments, param.new_length, *size))
        if param.show_data:
            self.warn("show_data has no effect: no window is opened.", self.block, "show_data")
        self.check_settings()
        with self.blaming_source():
            videos = read_video_list(self.source)
        self._videos = self.usable(videos)
        log.info("A total of %d videos.", len(self._videos))
        self.fingerprint = fingerprint([(video.folder, video.number) for video in self._videos])
        self.frames = FrameReader(param.root_folder, self.source, size)
        self.shape_like(self._sample(self._videos[0], self.generator(0, 0)))

    def read(self, position: Position) -> tuple[Labelled, None]:
        videos = self.listed_batch(self._videos, position.records)
        examples = decode_all(
            lambda n: self._sample(videos[n], self.generator(position.batches, n)),
            range(len(videos)),
        )
        cropped = self.crop(examples, position, partial(self.name_record, position.records))
        return (cropped, np.array([video.label for video in videos], np.float32)), None

    def name_record(self, taken: int, number: int) -> str:
        video = self.listed_batch(self._videos, taken)[number]
        return f"{self.source}:{video.line}: {video.folder}"

    def _sample(self, video: ListedVideo, generator: np.random.Generator) -> Pixels:
        with self.blaming_source(video.line):
            return self.sample(video, generator)
