"""Inside a script that `paceline verify` runs: record each update, save once, and stop or die on cue."""

import inspect
import json
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from paceline.core import nested, rng
from paceline.core.fingerprint import fingerprint
from paceline.data.user_state import has_state
from paceline.distributed import objects
from paceline.loop.iteration import Iteration
from paceline.training import wrappers

if TYPE_CHECKING:
    from paceline.checkpoint.schedule import Saver

_LIBRARIES = {
    "paceline",
    "torch",
    "tqdm",
    "numpy",
    "datasets",
    "transformers",
    "wandb",
    "mlflow",
    *sys.stdlib_module_names,
} - {"__main__"}


class Probe:
    def __init__(self, saver: "Saver", plan: str) -> None:
        settings = json.loads(plan)
        self._saver, self._run = saver, saver.run
        self._folder, self._last, self._save_at = Path(settings["folder"]), settings["last"], settings["save_at"]
        self.project = self._folder / "project"
        self._batches: dict[tuple[Iteration, int], list[int]] = {}
        self._entry: dict[str, Any] = {}
        self._rates: list[float] = []
        self._saved = False
        self._write(reproducible=self._run.engine.reproducible is not None)

    is_rehearsal = True

    def own_project(self) -> str:
        return str(self.project)

    def output_path(self, path: str) -> str:
        """Where the script's own files go, so that none of the user's is replaced."""
        return str(self._folder / "own" / f"{fingerprint(os.path.abspath(path)):x}" / Path(path).name)

    def on_load(self) -> None:
        self._write(loaded=True)

    def on_checkpoint(self) -> bool:
        self._save_if_due(saves_itself=True)
        return False

    def before_batch(self, record: Iteration) -> None:
        """The end of a loop's body, where a script is saved that has not called `checkpoint()` in it."""
        if record.trained:
            self._save_if_due(saves_itself=False)

    def on_batch(self, record: Iteration, batch: Any, rank: int) -> None:
        assert record.batch_info is not None
        share, places = record.batch_info.row_counts[rank], record.batch_info.places
        self._batches[record, record.delivered] = (
            [places[rank] if places else rank, fingerprint(batch)] if share and share.real else []
        )

    def before_step(self) -> None:
        if not self._entry:
            self._write(initial_weights=fingerprint(self._run.engine.all_parameters()))
        self._rates = [
            float(group["lr"]) for it in self._run.engine.optimizers for group in it.param_groups if "lr" in group
        ]

    def on_step(self) -> None:
        """With several optimizers, the last one's record of an update replaces the others'."""
        update = self._run.step.updates
        if update > self._last:
            self._stop()
        data = [digest for (record, _), digest in self._batches.items() if record.live and digest]
        self._batches.clear()
        tracked, variables = self._script_state()
        self._entry = {
            "update": update,
            "data": data + (self._entry["data"] if self._entry.get("update") == update else []),
            "random generators": fingerprint(rng.capture(self._run.runtime.device)),
            "learning rate": self._rates,
            "weights": self._weights(),
            "other state": tracked,
            "variables": variables,
        }
        self._write(**self._entry)

    def _save_if_due(self, saves_itself: bool) -> None:
        step, save_at = self._run.step, self._save_at
        if save_at is not None and not self._saved and step.updates >= save_at and not self._run.engine.window_is_open:
            self._saved = True
            self._saver.save_to(self.project / "checkpoints" / "checkpoint_0")
            self._write(saved_at=step.updates, saves_itself=saves_itself)

    def _stop(self) -> None:
        self._write(was_stopped=True)
        objects.barrier(self._run.runtime)
        sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    def _weights(self) -> int:
        engine = self._run.engine
        return fingerprint([[wrappers.bare(model).state_dict() for model in engine.models], engine.all_parameters()])

    def _script_state(self) -> tuple[dict[str, int], dict[str, int]]:
        """Of the script's variables: those that are state by their kind, and plain values that might be."""
        shapes = {parameter.shape for parameter in self._run.engine.all_parameters()}
        tracked, variables = {}, {}
        for name, value in _script_variables().items():
            if (
                isinstance(value, DataLoader | Dataset | Sampler | type)
                or inspect.ismodule(value)
                or inspect.isroutine(value)
            ):
                continue
            if has_state(value):
                tracked[name] = fingerprint(value.state_dict())
                continue
            contents = (
                value
                if nested.is_container(value) or isinstance(value, torch.Tensor)
                else getattr(value, "__dict__", value)
            )
            if hasattr(contents, "__len__") and not isinstance(contents, torch.Tensor) and len(contents) > 10_000:
                continue  # A dataset.
            tensors = nested.tensors(contents) if isinstance(contents, dict | list | tuple | torch.Tensor) else []
            if (
                tensors
                and all(tensor.shape in shapes or not tensor.ndim for tensor in tensors)
                and any(it.ndim for it in tensors)
            ):
                tracked[name] = fingerprint(tensors)
            elif isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() <= 10_000):
                variables[name] = fingerprint(value)
        return tracked, variables

    def _write(self, **entry: Any) -> None:
        with (self._folder / f"{self._run.runtime.rank}.jsonl").open("a") as log:
            print(json.dumps(entry), file=log)


def _script_variables() -> dict[str, Any]:
    """The variables of the calls that led here, other than Paceline's and torch's, and of the main module."""
    found = dict(vars(sys.modules["__main__"]))
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            found.update(frame.f_locals)
    variables = {name: value for name, value in found.items() if not name.startswith("__")}
    for _ in range(2):  # A trainer keeps its state in attributes.
        for name, value in list(variables.items()):
            if type(value).__module__.partition(".")[0] not in _LIBRARIES and not isinstance(value, type | Dataset):
                variables.update({f"{name}.{key}": item for key, item in getattr(value, "__dict__", {}).items()})
    # A tracker's run is no state of the training, and wandb's objects raise KeyError for an unknown attribute.
    return {name: it for name, it in variables.items() if not type(it).__module__.startswith(("wandb.", "mlflow."))}
