"""FP8 through torchao. `prepare` converts the layers."""

from paceline.compat.refusals import stand_ins
from paceline.training.fp8 import has_ao_layers

globals().update(
    stand_ins(
        "convert_model_to_fp8_ao filter_first_and_last_linear_layers filter_linear_layers find_first_last_linear_layers"
    )
)
