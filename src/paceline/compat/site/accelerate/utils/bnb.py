"""Loading with bitsandbytes."""

from logging import getLogger

from paceline.bigmodel.quantize import get_keys_to_not_convert, has_4bit_bnb_layers, load_and_quantize_model
from paceline.compat.modules import get_parameter_device
from paceline.compat.refusals import refused, stand_ins

logger = getLogger(__name__)
globals().update(stand_ins("get_quantized_model_device_map quantize_and_offload_8bit replace_with_bnb_layers"))
