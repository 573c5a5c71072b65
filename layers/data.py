from ..formats.database import open_database
from ..formats.datum import decode_batch
from ..formats.images import Channels
from .image_stream import ImageStream, Labelled
from .layer import Count
from .registry import register
from .stream import Position


@register("Data")
class Data(ImageStream):
    """Records from an LMDB or a LevelDB, in key order, through transform_param.

    Tops: images (N, C, H, W) and, if there is a second, labels (N). An encoded image keeps its
    own channels unless force_color or force_gray is set.
    """

    top_count = Count(1, 2)
    block = "data_param"
    settings = (block, "transform_param")

    def open(self) -> None:
        param = self.spec.data_param
        if param.rand_skip:
            self.warn("rand_skip has no effect on a Data layer.", self.block, "rand_skip")
        self._channels = self._forced_channels()
        with self.blaming_source():
            backend = param.backend if param.HasField("backend") else None
            self._database = open_database(self.source, backend)
            images, _ = decode_batch(self._database.read(None, 1)[0], self._channels)
        self.fingerprint = self._database.fingerprint
        self.shape_like(images[0])

    def read(self, position: Position) -> tuple[Labelled, bytes]:
        with self.blaming_source():
            records, key = self._database.read(position.key, self.batch_size)
            images, labels = decode_batch(records, self._channels)
        return (self.transform.cut(images, position.batches), labels), key

    def _forced_channels(self) -> Channels:
        transform = self.spec.transform_param
        is_color = transform.force_color or self.spec.data_param.force_encoded_color
        if is_color and transform.force_gray:
            raise self.error("force either colour or grey, not both.", "transform_param")
        if transform.force_gray:
            return Channels.GRAY
        return Channels.COLOR if is_color else Channels.STORED
