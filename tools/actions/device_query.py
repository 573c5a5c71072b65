"""`caffe device_query`: describes a GPU."""

import logging

from ...backends.cuda import device_properties
from .caffe_flags import CaffeFlags

log = logging.getLogger(__name__)

FLAGS = ("gpu",)


def run(flags: CaffeFlags) -> None:
    log.info("Querying GPUs %s", flags.gpu or "0")
    for device in flags.gpus() or [0]:
        for label, value in device_properties(device):
            log.info("%-31s%s", f"{label}:", value)
