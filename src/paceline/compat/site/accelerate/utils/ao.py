"""FP8 through torchao, which Paceline refuses."""

from paceline.compat.refusals import stand_ins

globals().update(
    stand_ins(
        "convert_model_to_fp8_ao filter_first_and_last_linear_layers filter_linear_layers "
        "find_first_last_linear_layers has_ao_layers"
    )
)
