"""Saving and loading sharded models."""

from logging import getLogger

from paceline.compat.accelerator import fsdp2_prepare_model
from paceline.compat.fsdp import (
    disable_fsdp_ram_efficient_loading,
    enable_fsdp_ram_efficient_loading,
    get_parameters_from_modules,
    load_fsdp_model,
    load_fsdp_optimizer,
    merge_fsdp_weights,
    save_fsdp_model,
    save_fsdp_optimizer,
)
from paceline.compat.refusals import refused, stand_ins

# `prepare` does the work of these.
ensure_weights_retied = refused("ensure_weights_retied")
fsdp2_load_full_state_dict = refused("fsdp2_load_full_state_dict")
fsdp2_prepare_auto_wrap_policy = refused("fsdp2_prepare_auto_wrap_policy")
fsdp2_switch_optimizer_parameters = refused("fsdp2_switch_optimizer_parameters")

logger = getLogger(__name__)
globals().update(stand_ins("fsdp2_apply_ac fsdp2_canonicalize_names get_fsdp2_grad_scaler"))
