from typing import Any, ClassVar

from ..model import Model
from ..ridge.model import RidgeModel
from ..ridge.transforms import TRANSFORMS
from ..task import Task
from .family import Family, Hyperparameters, Sampler


class Rocket(Family):
    """Fixed dilated kernels, pooled statistics of their responses, and a ridge regression.

    The transforms follow MiniRocket, MultiRocket and Hydra (Dempster, Tan, Schmidt, Webb and
    Bergmeir), and the random dilated shapelets of Guillaume, Vrain and Elloumi.
    """

    model_name = "Rocket"
    spans: ClassVar = {}

    def sample(self, sampler: Sampler) -> Hyperparameters:
        number = sampler.suggest_int("transform", 0, len(TRANSFORMS) - 1)
        return {"transform": list(TRANSFORMS)[number]}

    def create_model(
        self,
        transform: str = "MiniRocket",
        number_of_features: int | None = None,
        task: Any = Task.classification,
    ) -> Model:
        shapes = self.x_shape, self.number_of_classes
        return RidgeModel(transform, number_of_features, *shapes, task, self.metrics)
