"""The class of a prepared optimizer."""

from paceline.compat.accelerator import AcceleratedOptimizer
from paceline.compat.refusals import stand_ins
from paceline.utils import send_to_device


def move_to_device(state, device):
    return send_to_device(state, device)


globals().update(stand_ins("patch_optimizer_step"))
