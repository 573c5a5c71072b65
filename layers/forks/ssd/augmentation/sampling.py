"""batch_sampler: random crops that overlap an object by enough."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .....protos import caffe_pb2 as pb
from .objects import Boxes, areas, share_of, shared_areas

_TRIALS_AT_ONCE = 128


def choose_crop(
    samplers: Sequence[pb.BatchSampler], boxes: Boxes, generator: np.random.Generator
) -> Boxes | None:
    """Draw one of all the crops that the samplers offer, if they offer any."""
    offered: list[Boxes] = []
    for sampler in samplers:
        if sampler.use_original_image:
            offered += _offers(sampler, boxes, generator)
    return offered[generator.integers(len(offered))] if offered else None


def _offers(sampler: pb.BatchSampler, boxes: Boxes, generator: np.random.Generator) -> list[Boxes]:
    most = sampler.max_sample if sampler.HasField("max_sample") else sampler.max_trials
    found: list[Boxes] = []
    for done in range(0, sampler.max_trials, _TRIALS_AT_ONCE):
        crops = _draw(sampler.sampler, min(_TRIALS_AT_ONCE, sampler.max_trials - done), generator)
        found.extend(crops[_qualify(crops, boxes, sampler.sample_constraint)][: most - len(found)])
        if len(found) == most:
            break
    return found


def _draw(sampler: pb.Sampler, count: int, generator: np.random.Generator) -> Boxes:
    scales = generator.uniform(sampler.min_scale, sampler.max_scale, count)
    ratios = generator.uniform(sampler.min_aspect_ratio, sampler.max_aspect_ratio, count)
    stretch = np.sqrt(ratios).clip(scales, 1 / scales)  # so that neither side passes 1
    sides = np.column_stack([scales * stretch, scales / stretch])
    starts = generator.random((count, 2)) * (1 - sides)
    return np.concatenate([starts, starts + sides], axis=1).clip(0, 1).astype(np.float32)


def _qualify(crops: Boxes, boxes: Boxes, constraint: pb.SampleConstraint) -> NDArray[np.bool_]:
    """Return whether some object is within the bounds for each crop.

    As in the fork, only the first measure that has a bound decides.
    """
    shared = shared_areas(crops[:, None], boxes)
    of_crops, of_boxes = areas(crops)[:, None], areas(boxes)
    wholes = {
        "jaccard_overlap": of_crops + of_boxes - shared,
        "sample_coverage": of_crops,
        "object_coverage": of_boxes,
    }
    bounds = {field.name: value for field, value in constraint.ListFields()}
    for name, whole in wholes.items():
        if f"min_{name}" in bounds or f"max_{name}" in bounds:
            least, most = bounds.get(f"min_{name}", -np.inf), bounds.get(f"max_{name}", np.inf)
            measure = share_of(shared, whole)
            return np.asarray(((measure >= least) & (measure <= most)).any(axis=1))
    return np.ones(len(crops), bool)
