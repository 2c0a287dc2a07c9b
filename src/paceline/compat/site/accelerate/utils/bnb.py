"""Loading with bitsandbytes, which Paceline refuses."""

from paceline.compat.refusals import refused

load_and_quantize_model = refused("load_and_quantize_model")
