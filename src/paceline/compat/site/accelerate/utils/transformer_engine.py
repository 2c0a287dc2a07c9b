"""FP8 through Transformer Engine, which Paceline refuses."""

from paceline.compat.refusals import stand_ins

globals().update(stand_ins("apply_fp8_autowrap contextual_fp8_autocast convert_model has_transformer_engine_layers"))
