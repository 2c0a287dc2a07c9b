"""Loading with bitsandbytes, which Paceline refuses."""

from logging import getLogger

from paceline.compat.modules import get_parameter_device
from paceline.compat.refusals import refused, stand_ins

load_and_quantize_model = refused("load_and_quantize_model")

logger = getLogger(__name__)
globals().update(
    stand_ins(
        "get_keys_to_not_convert get_quantized_model_device_map has_4bit_bnb_layers quantize_and_offload_8bit "
        "replace_with_bnb_layers"
    )
)
