"""Prepared loaders and their positions."""

from typing import Any

from paceline._old_pickles.tables import Moved, Upgrades, naming, now_in, renaming
from paceline.core import pickling

MOVED: Moved = {
    "paceline.data.layout": now_in("data.loader_options", Options="LoaderOptions"),
    "paceline.data.progress": now_in("data.cursor", Progress="Cursor"),
    "paceline.data.position": now_in(
        "data.state", "Position", "LoaderState", Mark="WorkerPosition", Carry="UserState", Shape="LoaderSignature"
    ),
}

_POSITION = (
    *("epoch", "samples", "steps", "finished", "origin", "digest", "sampler"),
    *("workers", "marks", "turn", "offset", "late"),
)


def _position(state: dict[str, Any] | list[Any]) -> dict[str, Any]:
    fields = state if isinstance(state, dict) else dict(zip(_POSITION, state, strict=False))
    return {"offset": 0, "late": False} | renaming(marks="worker_positions")(fields)


def _signature(values: list[Any]) -> dict[str, Any]:
    fields = ("order", "length", "selection", "batch_size", "processes", "rank", "presharded", "dispatched", "window")
    return naming(*fields)(values) | {"long_selection": None}


def _cursor(state: dict[str, Any]) -> dict[str, Any]:
    from paceline.distributed.topology import flat

    renamed = renaming(step="loop", following="next_epoch", passes="iterations", bookmark="pending_seek")(state)
    return renamed | {"topology": flat(state["runtime"])}


def _loader(state: dict[str, Any]) -> dict[str, Any]:
    state = {"_total_batch_size": None} | renaming(_progress="_cursor")(state)
    return pickling.with_added(state, own=())


def _loaders(state: dict[str, Any]) -> dict[str, Any]:
    from paceline.distributed.topology import flat

    renamed = renaming(_step="_loop", _driver_is_designated="_is_designated")(state)
    return renamed | {"_topology": flat(state["_runtime"])}


UPGRADES: Upgrades = {
    "paceline.compat.loaders._ShownShard": lambda state: pickling.with_added(renaming(_progress="_cursor")(state), ()),
    "paceline.data.cursor.Cursor": _cursor,
    "paceline.data.loader.PreparedLoader": _loader,
    "paceline.data.loader_options.LoaderOptions": naming(
        *("config", "presharded", "owns_sampler", "prepared_on", "dropped_batches", "custom_iter", "slice_fn"),
        *("global_batch_size", "is_training_loader", "reproducible"),
    ),
    "paceline.data.registry.Loaders": _loaders,
    "paceline.data.saved_loader.SavedLoader": naming("state", "seek", "restart", "same_on_all_ranks"),
    "paceline.data.skip.SkippedLoader": lambda state: pickling.with_added(state, own=()),
    "paceline.data.state.LoaderSignature": _signature,
    "paceline.data.state.LoaderState": naming(
        "signature", "seed", "position", "next_epoch", "now", "persistent", "attributes"
    ),
    "paceline.data.state.Position": _position,
    "paceline.data.state.UserState": naming("sampler", "dataset", "worker_datasets"),
    "paceline.data.state.WorkerPosition": naming("count", "state", "upcoming", "ended", "generators", "drawn"),
}
