"""`Accelerator`'s methods that save and load."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from paceline.checkpoint import load, reshard
from paceline.checkpoint.restore import Request
from paceline.checkpoint.save import Hooks
from paceline.config.options import StrPath
from paceline.core import checks
from paceline.core.errors import ConfigurationError
from paceline.data.user_state import has_state
from paceline.facade.base import Base
from paceline.storage import export
from paceline.training import wrappers


class Saving(Base):
    def checkpoint(self, every: int | timedelta | None = None, keep: int | None = 2) -> str | None:
        """Save under `project_dir`, in the background, if `every` updates or that much time have passed.

        Every process calls this, at the end of the loop's body. It saves at most once for each update, and never
        inside a window. After SIGTERM or SIGUSR1 to any process, it saves and exits with code 75. Returns the path
        if it began a save.
        """
        saved = self._saver.checkpoint(every, keep)
        return None if saved is None else str(saved)

    def resume(self, *, restart_epoch: bool = False, weights_only: bool = True) -> str | None:
        """Go on from the newest whole checkpoint under `project_dir`. Returns its path, or None if there is none."""
        found = load.resume(self._saver, Request(True, True, restart_epoch, weights_only))
        return None if found is None else str(found)

    def save_state(
        self,
        output_dir: StrPath | None = None,
        safe_serialization: bool = True,
        *,
        blocking: bool = True,
        **save_model_func_kwargs: Any,
    ) -> str:
        """Save the whole run, atomically, and return the path. With `blocking=False`, return once it is copied."""
        checks.unsupported(**{f"save_state({name}=...)": True for name in save_model_func_kwargs})
        return str(self._saver.save_state(output_dir, checks.flag("safe_serialization", safe_serialization), blocking))

    def load_state(
        self,
        input_dir: StrPath | None = None,
        load_kwargs: dict[str, Any] | None = None,
        *,
        restart_epoch: bool = False,
        weights_only: bool = True,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Load a checkpoint. Loaders return to the start of their epoch, unless `use_stateful_dataloader` is set."""
        options = {"weights_only": weights_only, "strict": True, **(load_kwargs or {}), **load_model_func_kwargs}
        options.pop("map_location", None)  # Each tensor goes where the one that it replaces is.
        request = Request(
            self.dataloader_config.use_stateful_dataloader,
            False,
            restart_epoch,
            options.pop("weights_only"),
            options.pop("strict"),
        )
        checks.unsupported(**{f"load_state({name}=...)": True for name in options})
        load.load_state(self._saver, input_dir, request)

    def wait_for_checkpoint(self) -> None:
        """Return once the save in flight is on disk, or raise its error."""
        self._saver.wait()

    def end_training(self) -> None:
        """Wait for the save in flight, stop catching signals, and finish the trackers. The process stays in its job."""
        try:
            self._saver.close()
        finally:
            self._run.trackers.finish()

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Save and load these objects too, through their `state_dict` and `load_state_dict`."""
        if lacking := [type(it).__name__ for it in objects if not has_state(it)]:
            raise ConfigurationError(
                f"A registered object needs state_dict and load_state_dict, and these lack them: {lacking}."
            )
        self._run.registered += objects

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call `hook(models, weights, output_dir)` in each save. Files that it writes there join the checkpoint."""
        return _add_hook(self._run.save_hooks, hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call `hook(models, input_dir)` in each load. Models that it takes off the list are left to it."""
        return _add_hook(self._run.load_hooks, hook)

    def get_state_dict(self, model: Module, unwrap: bool = True) -> dict[str, Any]:
        """The model's weights, under the names that the unprepared model has.

        For a sharded model every process calls this. The main one gets all of them on the CPU, and the others `{}`.
        """
        return reshard.whole_weights(wrappers.bare(model) if unwrap else model, self.is_main_process)

    def save_model(
        self,
        model: Module,
        save_directory: StrPath,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write the weights alone, in the files that transformers loads."""
        directory, limit = self._saver.output("save_directory", save_directory), export.size_in_bytes(max_shard_size)
        self._saver.wait()
        writes = self.is_main_process or (self.project_configuration.save_on_each_node and self.is_local_main_process)
        state = reshard.whole_weights(wrappers.bare(model), writes)
        if writes:
            export.save_model(state, directory, limit, safe_serialization)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Like `torch.save`, on the main process only."""
        if not self._saver.probe:
            export.save(obj, f, self.project_configuration.save_on_each_node, safe_serialization)


def _add_hook(hooks: Hooks, hook: Callable[..., None]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
