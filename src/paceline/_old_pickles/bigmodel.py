"""Offloaded models, their hooks, the functions for big models, and stand-ins for `forward`."""

from typing import Any

from paceline._old_pickles.tables import Moved, Upgrades, naming, now_in
from paceline.core.pickling import with_added

MOVED: Moved = {
    "paceline.bigmodel.shortcut": now_in("bigmodel.cpu_fast_path", Shortcut="CpuFastPath"),
    "paceline.bigmodel.memory": now_in("bigmodel.budgets", "get_max_memory", "get_balanced_memory"),
    "paceline.bigmodel.maps": now_in("bigmodel.device_map", "check_device_map", "clean_device_map"),
    "paceline.bigmodel.loading": now_in("bigmodel.load_checkpoint", "load_checkpoint_in_model"),
}


def _keeping_all(state: dict[str, Any]) -> dict[str, Any]:
    """For a class whose fields have kept their names, and to which users may have added attributes."""
    return with_added(state, own=())


def _align_devices_hook(state: dict[str, Any]) -> dict[str, Any]:
    fields = state | {"_fast_path": state.get("_shortcut")}
    return with_added(fields, own=("_shortcut", "_within", "_own_lock", "_lent", "_users"))


def _fetch_request(state: tuple[None, dict[str, Any]]) -> dict[str, Any]:
    """Python pickles an object with slots as its dict, which is None, and the slots' values."""
    return state[1]


UPGRADES: Upgrades = {
    "paceline.core.forward.ForwardStandIn": _keeping_all,
    "paceline.bigmodel.align.AlignDevicesHook": _align_devices_hook,
    "paceline.bigmodel.cpu_fast_path.CpuFastPath": naming("_members", "_prefetcher"),
    "paceline.bigmodel.hooks.CpuOffload": _keeping_all,
    "paceline.bigmodel.hooks.LayerwiseCastingHook": _keeping_all,
    "paceline.bigmodel.hooks.SequentialHook": _keeping_all,
    "paceline.bigmodel.hooks.UserCpuOffloadHook": _keeping_all,
    "paceline.bigmodel.mapped.TensorInFile": naming("file", "start", "shape", "dtype", "strides"),
    "paceline.bigmodel.offload.OffloadedWeightsLoader": _keeping_all,
    "paceline.bigmodel.offload.PrefixedDataset": _keeping_all,
    "paceline.bigmodel.prefetch.FetchRequest": _fetch_request,
    "paceline.bigmodel.prefetch.Prefetcher": naming("_requests", "_blocks", "_following", "keeps_pages"),
}
