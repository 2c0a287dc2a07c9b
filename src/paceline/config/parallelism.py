"""How a job's processes are arranged, with Accelerate's names."""

from dataclasses import asdict, dataclass
from typing import Any

from paceline.config import environment
from paceline.core import checks
from paceline.core.errors import ConfigurationError
from paceline.core.pickling import pickled_with_added

_SIZES = ("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size")


@pickled_with_added("enable_async_tp")
@dataclass
class TorchTensorParallelConfig:
    """Settings of tensor parallelism, for the `tp_handler` of a `ParallelismConfig`.

    Args:
        enable_async_tp: Paceline does not implement it, and `ParallelismConfig` refuses it if true.
    """

    enable_async_tp: bool = False


@pickled_with_added("cp_comm_strategy")
@dataclass
class TorchContextParallelConfig:
    """Accelerate's settings for the `cp_handler` of a `ParallelismConfig`.

    Args:
        cp_comm_strategy: `"allgather"` or `"alltoall"`. It has no effect: heads are always traded by all-to-all.

    Raises:
        ConfigurationError: It is neither.
    """

    cp_comm_strategy: str | None = None

    def __post_init__(self) -> None:
        given = self.cp_comm_strategy or "allgather"
        self.cp_comm_strategy = checks.choice("cp_comm_strategy", given, ("allgather", "alltoall"))


@pickled_with_added(
    *("sp_seq_length", "sp_seq_length_is_variable", "sp_attn_implementation"),
    *("sp_allow_recurrent_layers", "sp_disable_in_eval"),
)
@dataclass
class DeepSpeedSequenceParallelConfig:
    """Accelerate's settings for the `sp_handler` of a `ParallelismConfig`. None of them has an effect.

    Args:
        sp_seq_length: Sequences may have any length that `sp_size` divides.
        sp_seq_length_is_variable: Likewise.
        sp_attn_implementation: The model must use `"sdpa"`.
        sp_allow_recurrent_layers: Those are refused.
        sp_disable_in_eval: Sequences are split wherever `maybe_context_parallel` is entered.
    """

    sp_seq_length: int | None = None
    sp_seq_length_is_variable: bool | None = None
    sp_attn_implementation: str | None = None
    sp_allow_recurrent_layers: bool | None = None
    sp_disable_in_eval: bool | None = None


@pickled_with_added(
    "dp_replicate_size",
    "dp_shard_size",
    "tp_size",
    "cp_size",
    "cp_backend",
    "sp_size",
    "sp_backend",
    "tp_handler",
    "cp_handler",
    "sp_handler",
)
@dataclass
class ParallelismConfig:
    """How a job's ranks divide the data and the model. Pass it as the `parallelism_config` of an `Accelerator`.

    The sizes must multiply to the number of processes, unless all are 1. A size that is not given comes from its
    variable, such as `PARALLELISM_CONFIG_TP_SIZE`, or else is 1.

    Args:
        dp_replicate_size: How many copies of the model there are. Each gets other batches.
        dp_shard_size: Over how many ranks FSDP shards each copy. Each gets other batches.
        tp_size: How many neighbouring ranks split each layer between them, and share a batch.
        cp_size: How many ranks share a batch, and split its sequences inside `maybe_context_parallel`. If the model is
            sharded, it is sharded over these too.
        cp_backend: It has no effect. By default, `"torch"`.
        sp_size: Another name for `cp_size`. Only one of them may be above 1.
        sp_backend: It has no effect. By default, `"deepspeed"`.
        tp_handler: A `TorchTensorParallelConfig`.
        cp_handler: A `TorchContextParallelConfig`. It has no effect.
        sp_handler: A `DeepSpeedSequenceParallelConfig`. It has no effect.

    Raises:
        ConfigurationError: A size is no integer of at least 1, or both `cp_size` and `sp_size` are above 1.
        UnsupportedError: `tp_handler` has `enable_async_tp`.
    """

    dp_replicate_size: int = None  # type: ignore[assignment]
    dp_shard_size: int = None  # type: ignore[assignment]
    tp_size: int = None  # type: ignore[assignment]
    cp_size: int = None  # type: ignore[assignment]
    cp_backend: str | None = None
    sp_size: int = None  # type: ignore[assignment]
    sp_backend: str | None = None
    tp_handler: Any = None
    cp_handler: Any = None
    sp_handler: Any = None

    def __post_init__(self) -> None:
        for name in _SIZES:
            size = getattr(self, name)
            size = environment.number(f"PARALLELISM_CONFIG_{name.upper()}", 1) if size is None else size
            setattr(self, name, checks.integer(name, size, 1))
        self.cp_backend = self.cp_backend or "torch"
        self.sp_backend = self.sp_backend or "deepspeed"
        if self.cp_enabled and self.sp_enabled:
            raise ConfigurationError(
                f"cp_size={self.cp_size} and sp_size={self.sp_size} both say how many processes split a sequence. Give "
                "one of them."
            )
        checks.unsupported(enable_async_tp=getattr(self.tp_handler, "enable_async_tp", False))

    def to_json(self) -> dict[str, Any]:
        """List the settings, as for a log.

        Returns:
            A copy of each field by its name. A handler that is a dataclass becomes a dict too.
        """
        return asdict(self)

    @property
    def total_size(self) -> int:
        """How many processes the sizes need: their product."""
        return self.data_parallel_size * self.non_data_parallel_size

    @property
    def data_parallel_size(self) -> int:
        """How many different batches a step has."""
        return self.dp_replicate_size * self.dp_shard_size

    @property
    def non_data_parallel_size(self) -> int:
        """How many ranks share a batch."""
        return self.tp_size * self.cp_size * self.sp_size

    @property
    def dp_replicate_enabled(self) -> bool:
        """Whether there are several copies of the model."""
        return self.dp_replicate_size > 1

    @property
    def dp_shard_enabled(self) -> bool:
        """Whether each copy of the model is sharded."""
        return self.dp_shard_size > 1

    @property
    def tp_enabled(self) -> bool:
        """Whether layers are split between ranks."""
        return self.tp_size > 1

    @property
    def cp_enabled(self) -> bool:
        """Whether `cp_size` is above 1."""
        return self.cp_size > 1

    @property
    def sp_enabled(self) -> bool:
        """Whether `sp_size` is above 1."""
        return self.sp_size > 1

    @property
    def dp_dim_names(self) -> list[str]:
        """Those of the dimensions `dp_replicate` and `dp_shard` that are longer than 1."""
        return self._longer_than_one("dp_replicate", "dp_shard")

    @property
    def non_dp_dim_names(self) -> list[str]:
        """Those of the dimensions `cp` and `tp` that are longer than 1. `sp_size` is the length of `cp` too."""
        return ["cp"] * (self.cp_enabled or self.sp_enabled) + self._longer_than_one("tp")

    @property
    def active_mesh_dims(self) -> list[str]:
        """All dimensions that are longer than 1, in the mesh's order."""
        return self.dp_dim_names + self.non_dp_dim_names

    @property
    def fsdp_dim_names(self) -> list[str]:
        """The dimensions of `Accelerator.torch_device_mesh` that FSDP works over, apart from `cp`."""
        return [*self._longer_than_one("dp_replicate"), "dp_shard"]

    def _longer_than_one(self, *dimensions: str) -> list[str]:
        return [dimension for dimension in dimensions if getattr(self, f"{dimension}_enabled")]
