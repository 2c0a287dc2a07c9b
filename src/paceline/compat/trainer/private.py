"""All that Paceline relies on in `Trainer` and trl's subclasses, and that they do not promise.

No other file names any of it.
"""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paceline.core import nested

TRAINING_LOOP = "_inner_training_loop"
AFTER_STEP = "_maybe_log_save_evaluate"
SAVE = "_save_checkpoint"
WRITE_MODEL = "_save"
RUN_FOLDER = "_get_output_dir"
PUSH = "_push_from_checkpoint"
LOAD_GENERATORS = "_load_rng_state"
LOAD_BEST = "_load_best_model"
LOAD_MODEL = "_load_from_checkpoint"
LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"

METHODS = {
    TRAINING_LOOP: ("batch_size", "args", "resume_from_checkpoint", "trial"),
    AFTER_STEP: ("tr_loss", "grad_norm", "model", "trial"),
    SAVE: ("model", "trial"),
    WRITE_MODEL: ("output_dir", "state_dict"),
    RUN_FOLDER: ("trial",),
    PUSH: ("checkpoint_folder",),
    LOAD_GENERATORS: ("checkpoint",),
    LOAD_BEST: (),
    LOAD_MODEL: ("resume_from_checkpoint",),
    LOAD_OPTIMIZER: ("checkpoint",),
    "train": ("resume_from_checkpoint", "trial"),
    "get_train_dataloader": (),
    "set_initial_training_values": ("args", "dataloader"),
    "get_batch_samples": ("epoch_iterator", "num_batches", "device"),
    "training_step": ("model", "inputs", "num_items_in_batch"),
    "get_total_train_batch_size": ("args",),
}
"""The methods that are wrapped, each with the parameters that it must begin with."""

ATTRIBUTES = (
    "_train_batch_size",
    "_globalstep_last_logged",
    "_total_loss_scalar",
    "current_gradient_accumulation_steps",
)
_TRL_COUNTS = ("_step", "_total_train_tokens")
_WRITERS = ("save_model", "_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_SAFETENSORS_USERS = ("transformers.modeling_utils", "peft.peft_model")


def base_class() -> Any:
    """`transformers.Trainer`, if that has been imported."""
    return getattr(sys.modules.get("transformers.trainer"), "Trainer", None)


def version() -> tuple[int, ...]:
    """The major and the minor version of transformers."""
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def misfit(trainer: Any) -> str | None:
    """Why Paceline cannot follow this trainer's loop, if it cannot."""
    if not (4, 57) <= version() < (6, 0):
        return f"it supports transformers 4.57 and 5, and this is {sys.modules['transformers'].__version__}"
    base = base_class()
    for name, expected in METHODS.items():
        method = getattr(base, name, None)
        if method is None or tuple(inspect.signature(method).parameters)[1 : len(expected) + 1] != expected:
            return f"Trainer.{name} is not as it expects"
    if not inspect.unwrap(getattr(base, TRAINING_LOOP)).__module__.startswith("transformers."):
        return f"Trainer.{TRAINING_LOOP} has been replaced"
    for name in (TRAINING_LOOP, AFTER_STEP, SAVE):
        for method in _overrides(trainer, name):
            if name not in inspect.unwrap(method).__code__.co_names:
                return f"{method.__qualname__} does not call Trainer's"
    return None


def may_touch_saved_files(trainer: Any) -> bool:
    """Whether code other than transformers' and peft's runs after a file of a checkpoint has been written."""
    if any(_overrides(trainer, name) for name in _WRITERS):
        return True
    save_model = getattr(type(trainer.accelerator.unwrap_model(trainer.model, True, False)), "save_pretrained", None)
    if save_model is not None and not save_model.__module__.startswith(("transformers.", "peft.")):
        return True
    return not all(_ends_with_call(method, SAVE) for method in _overrides(trainer, SAVE))


def safetensors_writers() -> list[tuple[Any, str]]:
    """Each module and name through which a trainer's save calls safetensors' `save_file`."""
    users = [sys.modules[name] for name in _SAFETENSORS_USERS if name in sys.modules]
    named = [(module, "safe_save_file") for module in users if hasattr(module, "safe_save_file")]
    return [(sys.modules["safetensors.torch"], "save_file"), *named]


def batch_size(trainer: Any) -> int:
    """That of one rank's micro-batch."""
    return int(trainer._train_batch_size)


def last_logged_step(trainer: Any) -> int:
    """The step since which the loss is being summed for the next log."""
    return int(trainer._globalstep_last_logged)


def go_on_summing_loss(trainer: Any, since: int, carried: float) -> None:
    """The next log covers the steps since that one. The final `train_loss` must not have the `carried` sum twice."""
    trainer._globalstep_last_logged = since
    add_to_total_loss(trainer, -carried)


def add_to_total_loss(trainer: Any, amount: float) -> None:
    """That is the sum behind the final `train_loss`."""
    trainer._total_loss_scalar += amount


def stateful_callbacks(trainer: Any) -> list[Any]:
    """Those whose `state()` goes into `trainer_state.json`. `Trainer` restores it only on request."""
    exportable = sys.modules["transformers.trainer_callback"].ExportableState
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, exportable)]


def has_stopped_early(trainer: Any) -> bool:
    """Whether an `EarlyStoppingCallback` has run out of patience."""
    kind = sys.modules["transformers.trainer_callback"].EarlyStoppingCallback
    stoppers = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, kind)]
    return any(0 < one.early_stopping_patience_counter >= one.early_stopping_patience for one in stoppers)


def generates(trainer: Any) -> bool:
    """Whether this is one of trl's trainers that generate for several micro-batches at once, such as GRPO's."""
    return hasattr(trainer, "_buffered_inputs")


def trl_state(trainer: Any) -> dict[str, Any]:
    """What trl's trainers keep in memory alone: the metrics since the last log, and generations still to train on."""
    state = {name: getattr(trainer, name) for name in _TRL_COUNTS if isinstance(getattr(trainer, name, None), int)}
    metrics = getattr(trainer, "_metrics", None)
    if isinstance(metrics, dict) and isinstance(metrics.get("train"), dict):
        state["_metrics"] = {name: list(values) for name, values in metrics["train"].items()}
    cycle = (getattr(trainer.args, "steps_per_generation", None) or 1) * getattr(trainer.args, "num_iterations", 1)
    if generates(trainer) and state.get("_step", 0) % cycle:
        state["_buffered_inputs"] = trainer._buffered_inputs
    return state


def restore_trl_state(trainer: Any, state: dict[str, Any]) -> None:
    """Put back what `trl_state` gave."""
    for name, value in state.items():
        if name == "_metrics" and hasattr(trainer, name):
            trainer._metrics["train"].update(value)
        elif hasattr(trainer, name):
            setattr(trainer, name, nested.send_to_device(value, trainer.args.device))


def set_micro_batches(trainer: Any, count: int) -> None:
    """What `training_step` divides a mean loss by."""
    trainer.current_gradient_accumulation_steps = count


def steps_after_short_window() -> bool:
    """Whether the optimizer steps after a stream's last micro-batches, if they do not fill an update."""
    return version() >= (5, 0)


def micro_batches_awaited(trainer: Any, loader: Any, updates: int, asked: int) -> int:
    """How many it takes until the optimizer steps. In a resumed epoch, version 4 asks for too many at the end."""
    if version() >= (5, 0) or not sys.modules["transformers.trainer_utils"].has_length(loader):
        return asked
    steps: int = trainer.args.gradient_accumulation_steps
    return max(min(steps, len(loader) - updates * steps), 0)


def with_resume_point(values: tuple[Any, ...], epoch: int, updates: int) -> tuple[Any, ...]:
    """The result of `set_initial_training_values`, from which `Trainer` will conclude that it stands here."""
    return values[0], _UpdatesInEpoch(values[1], epoch, updates), *values[2:]


class _UpdatesInEpoch(int):
    """`Trainer` divides its step by this to find its epoch and its place in that, which is wrong for a stream.

    In version 4 that happens in the middle of its loop's function, where no method can be wrapped.
    """

    _epoch: int
    _updates: int

    def __new__(cls, value: int, epoch: int, updates: int) -> "_UpdatesInEpoch":
        number = super().__new__(cls, value)
        number._epoch = epoch
        number._updates = updates
        return number

    def __rfloordiv__(self, step: int) -> int:
        return self._epoch

    def __rmod__(self, step: int) -> int:
        return self._updates


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object or a module another attribute for a while."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _overrides(trainer: Any, name: str) -> list[Callable[..., Any]]:
    kinds = type(trainer).__mro__
    return [vars(kind)[name] for kind in kinds[: kinds.index(base_class())] if name in vars(kind)]


def _ends_with_call(method: Callable[..., Any], name: str) -> bool:
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
    except (OSError, SyntaxError):
        return False
    call = getattr(function.body[-1], "value", None)
    return isinstance(call, ast.Call) and getattr(call.func, "attr", None) == name
