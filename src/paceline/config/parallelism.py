"""How a job's processes are arranged, with Accelerate's names."""

from dataclasses import asdict, dataclass
from typing import Any

from paceline.config import environment
from paceline.core import checks

_SIZES = ("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size")


@dataclass
class TorchTensorParallelConfig:
    enable_async_tp: bool = False


@dataclass
class ParallelismConfig:
    """The sizes multiply to the number of processes. What is not given comes from `PARALLELISM_CONFIG_*`, or is 1."""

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
        self.cp_backend, self.sp_backend = self.cp_backend or "torch", self.sp_backend or "deepspeed"
        checks.unsupported(
            cp_size=self.cp_enabled,
            sp_size=self.sp_enabled,
            enable_async_tp=getattr(self.tp_handler, "enable_async_tp", False),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def total_size(self) -> int:
        return self.data_parallel_size * self.non_data_parallel_size

    @property
    def data_parallel_size(self) -> int:
        return self.dp_replicate_size * self.dp_shard_size

    @property
    def non_data_parallel_size(self) -> int:
        return self.tp_size * self.cp_size * self.sp_size

    @property
    def dp_replicate_enabled(self) -> bool:
        return self.dp_replicate_size > 1

    @property
    def dp_shard_enabled(self) -> bool:
        return self.dp_shard_size > 1

    @property
    def tp_enabled(self) -> bool:
        return self.tp_size > 1

    @property
    def cp_enabled(self) -> bool:
        return self.cp_size > 1

    @property
    def sp_enabled(self) -> bool:
        return self.sp_size > 1

    @property
    def dp_dim_names(self) -> list[str]:
        return ["dp_replicate"] * self.dp_replicate_enabled + ["dp_shard"] * self.dp_shard_enabled

    @property
    def non_dp_dim_names(self) -> list[str]:
        return ["tp"] * self.tp_enabled

    @property
    def active_mesh_dims(self) -> list[str]:
        return self.dp_dim_names + self.non_dp_dim_names

    @property
    def fsdp_dim_names(self) -> list[str]:
        """The dimensions of `Accelerator.torch_device_mesh` that FSDP works over."""
        return ["dp_replicate"] * self.dp_replicate_enabled + ["dp_shard"]
