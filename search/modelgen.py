"""Generates random candidates, as mcfly's module of this name does."""

from collections.abc import Sequence
from typing import Any

from ..errors import CupressoError
from .candidate.metrics import metric_names
from .data.arguments import check_count, new_seed
from .data.targets import as_task
from .task import Task
from .tuner.space import Candidate, ModelTypes, SearchSpace

_MCFLY_TYPES = ("CNN", "DeepConvLSTM", "ResNet", "InceptionTime")


def generate_models(
    x_shape: Sequence[int | None],
    number_of_output_dimensions: int | None = None,
    number_of_models: int = 5,
    model_types: ModelTypes | None = None,
    task: str = Task.classification,
    metrics: Sequence[str] | None = None,
    *,
    seed: int | None = None,
    gpu: int | None = None,
    number_of_classes: int | None = None,
    **ranges: Any,
) -> list[Candidate]:
    """Return random, untrained candidates, each as (model, hyperparameters, family name).

    Args:
        x_shape: (series, steps, channels), with None for the steps if lengths differ.
        number_of_output_dimensions: The number of classes or of regression targets.
        number_of_models: The number of candidates.
        model_types: The families, as names or classes. By default they are mcfly's four: CNN,
            DeepConvLSTM, ResNet and InceptionTime.
        task: "classification" or "regression".
        metrics: The names of the metrics to report.
        seed: The seed of the hyperparameters and the initial weights.
        gpu: The number of a GPU. By default the CPU is used.
        number_of_classes: The name of `number_of_output_dimensions` in older versions of mcfly.
        **ranges: Ranges of hyperparameters, such as `cnn_max_layers=3`.

    Raises:
        CupressoError: A family or a keyword is unknown, or a range is empty.
    """
    if "model_type" in ranges:  # the name in mcfly's older versions
        if model_types is not None:
            raise CupressoError("Give model_type or model_types, not both.")
        model_types = ranges.pop("model_type") or _MCFLY_TYPES[:2]
    outputs = number_of_output_dimensions or number_of_classes
    shapes, kind = (x_shape, check_count(outputs, "number_of_output_dimensions")), as_task(task)
    if len(x_shape) not in (2, 3):
        raise CupressoError(f"x_shape is {x_shape}, but must be (series, steps, channels).")
    model_types = _MCFLY_TYPES if model_types is None else model_types
    space = SearchSpace(model_types, shapes, metric_names(metrics, kind), ranges)
    seed, candidates = new_seed() if seed is None else seed, []
    for number in range(check_count(number_of_models, "number_of_models")):
        name = space.family_for(number, seed)
        drawn = space.hyperparameters(name, new_seed(seed, number, 1))
        candidates.append(space.candidate(name, drawn, kind, new_seed(seed, number, 2)))
        candidates[-1].model.gpu = gpu
    return candidates
