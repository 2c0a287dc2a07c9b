"""Paceline's counterparts of this module's names."""

from paceline.config.fsdp import SHARDING_STRATEGIES, WRAP_POLICIES

FSDP_SHARDING_STRATEGY, FSDP_AUTO_WRAP_POLICY = SHARDING_STRATEGIES, WRAP_POLICIES
FSDP_BACKWARD_PREFETCH = ["BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"]
FSDP_STATE_DICT_TYPE = ["FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT"]
FSDP2_STATE_DICT_TYPE = ["SHARDED_STATE_DICT", "FULL_STATE_DICT"]
FSDP_MODEL_NAME = "pytorch_model_fsdp"
MODEL_NAME, SAFE_MODEL_NAME = "pytorch_model", "model"
OPTIMIZER_NAME, SCHEDULER_NAME, SAMPLER_NAME = "optimizer", "scheduler", "sampler"
RNG_STATE_NAME, SCALER_NAME, PROFILE_PATTERN_NAME = "random_states", "scaler.pt", "profile_{suffix}.json"
WEIGHTS_NAME, SAFE_WEIGHTS_NAME = "pytorch_model.bin", "model.safetensors"
WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_INDEX_NAME = f"{WEIGHTS_NAME}.index.json", f"{SAFE_WEIGHTS_NAME}.index.json"
WEIGHTS_PATTERN_NAME, SAFE_WEIGHTS_PATTERN_NAME = "pytorch_model{suffix}.bin", "model{suffix}.safetensors"
