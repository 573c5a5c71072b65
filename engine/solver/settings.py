"""Checks the plain numbers of a solver file. Schedules, rules and nets check their own."""

import logging
import math

from ...errors import CupressoError
from ...layers.forks.ssd.average_precision import AP_VERSIONS
from ...protos import caffe_pb2 as pb
from ...protos.fields import given_fields
from ...protos.prototxt import Parsed

log = logging.getLogger(__name__)

_MINIMUMS = {
    **dict.fromkeys(("iter_size", "average_loss", "muon_steps"), 1),
    **dict.fromkeys(("min_lr", "min_lr_iter", "warmup_iter", "final_momentum_iter"), 0),
}
_MAX_MUON_STEPS = 50
_CHOICES = {"eval_type": ("classification", "detection"), "ap_version": AP_VERSIONS}


def check_settings(source: Parsed[pb.SolverParameter]) -> None:
    for name, least in _MINIMUMS.items():
        if (value := getattr(source.message, name)) < least:
            message = f"{name} is {value:g}, but must be at least {least}."
            raise CupressoError(f"{source.place.child(name)}: {message}")
    for name, choices in _CHOICES.items():
        if (value := getattr(source.message, name)) not in choices:
            message = f'{name} is "{value}", but must be one of {", ".join(choices)}.'
            raise CupressoError(f"{source.place.child(name)}: {message}")
    for name, value in given_fields(source.message).items():
        # An infinite limit is a common way to turn clipping off.
        if isinstance(value, float) and not math.isfinite(value) and name != "clip_gradients":
            raise CupressoError(
                f"{source.place.child(name)}: {name} is {value}, but must be finite."
            )
    spec = source.message
    if not 0 <= spec.muon_momentum < 1:
        message = f"muon_momentum is {spec.muon_momentum:g}, but must be at least 0 and below 1."
        raise CupressoError(f"{source.place.child('muon_momentum')}: {message}")
    if spec.muon_steps > _MAX_MUON_STEPS:
        message = f"muon_steps is {spec.muon_steps}, but must be at most {_MAX_MUON_STEPS}."
        raise CupressoError(f"{source.place.child('muon_steps')}: {message}")
    # As in Caffe, a negative count runs nothing, and a negative interval acts as a positive one.
    for name, value in (("max_iter", 0), ("display", -spec.display), ("snapshot", -spec.snapshot)):
        if getattr(spec, name) < 0:
            log.warning(
                "%s: %s is negative, and acts as %d.", source.place.child(name), name, value
            )
            setattr(spec, name, value)
    for index, batches in enumerate(spec.test_iter):
        if batches < 0:
            place = source.place.child("test_iter", index)
            log.warning("%s: test_iter is negative, and acts as 0.", place)
            spec.test_iter[index] = 0
    for name in ("base_lr", "max_iter"):
        if name not in given_fields(source.message):
            log.warning("%s: %s is not set, so nothing is learnt.", source.place, name)
    if spec.debug_info and not spec.display:
        place = source.place.child("debug_info")
        log.warning("%s: without display, debug_info logs nothing of the train net.", place)
