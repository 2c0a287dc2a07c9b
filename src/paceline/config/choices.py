"""The names that a setting can take. The command line reads them too, so nothing here imports torch."""

SHARDING_STRATEGIES = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"]
"""FSDP1's strategies. Older config files give one by its place in this list, counted from 1."""
WRAP_POLICIES = ["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"]
BACKWARD_PREFETCHES = ["BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH"]
STATE_DICT_TYPES = ["FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT"]

PRECISIONS = ["no", "fp16", "bf16", "fp8"]
COMPILE_MODES = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
DEEPSPEED_LAUNCHERS = ["standard", "nossh", "pdsh", "openmpi", "mvapich", "mpich", "slurm"]
RENDEZVOUS_BACKENDS = ["static", "c10d", "etcd", "etcd-v2"]
