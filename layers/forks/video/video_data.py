from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ....backends.ir.expr import Expr, Shape
from ....backends.ir.program import Program
from ....backends.ir.tensor import Tensor
from ....formats.datasets.videos import C3D_FRAME_NAMES, ONLY_FOLDERS, ListedVideo
from ....formats.images import Channels, Pixels
from ...core.layer import Count
from ...core.registry import register
from ...data.transform import transform_mean
from .video_stream import VideoStream


@register("VideoData")
class VideoData(VideoStream):
    """Clips of new_length frames from folders, as in C3D and video-caffe, through transform_param.

    Tops: clips (N, C, new_length, H, W) and, if there is a second, labels (N). A line of the list
    gives a folder, the first frame's number and a label. With use_temporal_jitter it gives the
    count of frames instead, and a clip starts at random in TRAIN and at frame 1 in TEST.
    Frames are named 000001.jpg with use_image, as in C3D, and otherwise image_0001.jpg.
    A mean file may hold one frame or a whole clip.
    """

    top_count = Count(1, 2)

    def check_settings(self) -> None:
        if self.param.HasField("use_image") and not self.param.use_image:
            raise self.error(f"{ONLY_FOLDERS} Then set use_image: true.", self.block, "use_image")

    def usable(self, videos: list[ListedVideo]) -> list[ListedVideo]:
        if not self.param.use_temporal_jitter:
            return videos
        long = [video for video in videos if video.number >= self._span]
        if short := next((video for video in videos if video.number < self._span), None):
            fact = f"{self.source}:{short.line}: a clip needs {self._span} frames, "
            fact += f"but {short.folder} has {short.number}."
            if not long or not self.is_training:
                raise self.error(fact, self.block, "source")
            self.warn(f"{fact} As in C3D, {len(videos) - len(long)} such video(s) are left out.")
        return long

    def sample(self, video: ListedVideo, generator: np.random.Generator) -> Pixels:
        param, first = self.param, video.number
        if param.use_temporal_jitter:
            room = video.number - self._span if self.is_training else 0
            first = 1 + int(generator.integers(room + 1))
        pattern = C3D_FRAME_NAMES if param.use_image else "image_%04d.jpg"
        names = (pattern % n for n in range(first, first + self._span, param.sampling_rate))
        frames = self.frames.read(video, names, Channels.COLOR if param.is_color else Channels.GRAY)
        return frames.swapaxes(0, 1).reshape(-1, *frames.shape[2:])

    def mean_for(self, shape: Shape) -> NDArray[np.float32] | None:
        mean, length = transform_mean(self, may_be_clip=True), self.param.new_length
        if mean is None or mean.size == 1:
            return mean
        clip = (shape[0] // length, length, *shape[1:])
        frames = mean if mean.ndim == 4 else mean[:, np.newaxis]
        size = shape[1:] if self.spec.transform_param.HasField("mean_file") else (1, 1)
        if frames.shape not in ((clip[0], 1, *size), (clip[0], length, *size)):
            message = f"the mean has shape {mean.shape}, but a clip has {clip}."
            raise self.error(message, "transform_param")
        return np.broadcast_to(frames, (*clip[:2], *size)).reshape(-1, *size)

    def forward(self, ops: Program, bottoms: Sequence[Tensor]) -> Sequence[Expr]:
        planes, *labels = super().forward(ops, bottoms)
        (count, depth, *size), length = planes.shape, self.param.new_length
        return [ops.reshape(planes, (count, depth // length, length, *size)), *labels]

    @property
    def _span(self) -> int:
        return self.param.new_length * self.param.sampling_rate
