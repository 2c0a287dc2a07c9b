"""Getting into `Trainer.train`. A `Trainer` builds an accelerator as it is made, and that calls `adopt`."""

import functools
import inspect
import sys
from typing import Any

from paceline.compat.trainer import exports, private, sequences
from paceline.compat.trainer.mirror import Mirror
from paceline.compat.trainer.session import Session
from paceline.config import environment
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn
from paceline.core.files import is_url

_MARK = "_paceline_wraps_this"


def trainer_that_is_calling() -> Any:
    """The `Trainer` whose own method is building an accelerator, if one is."""
    base = private.base_class()
    frame = sys._getframe(1) if base is not None else None
    while frame is not None and frame.f_globals.get("__name__", "").startswith("paceline."):
        frame = frame.f_back
    owner = frame.f_locals.get("self") if frame is not None else None
    is_its_own = frame is not None and frame.f_code.co_name == "create_accelerator_and_postprocess"
    return owner if is_its_own and isinstance(owner, base) else None


def adopt(trainer: Any, accelerator: Any) -> None:
    """Have this trainer's `train` run in a `Session`, unless it does not fit or the user has asked not to."""
    engine = accelerator._engine
    if is_url(trainer.args.output_dir):
        raise ConfigurationError(
            f"Trainer's output_dir must be a local folder. Put the bucket's URL in {environment.CHECKPOINT_URL}."
        )
    sequences.adopt(accelerator, private.base_class())
    why_not = private.misfit(trainer)
    if environment.switch(environment.STOCK_TRAINER) or why_not:
        if engine.global_batch_size or environment.text(environment.CHECKPOINT_URL):
            asked = "a global batch size" if engine.global_batch_size else "a URL for its checkpoints"
            cause = why_not or f"{environment.STOCK_TRAINER} is set"
            raise ConfigurationError(f"Paceline cannot give this Trainer {asked}: {cause}. Leave it out.")
        if not environment.switch(environment.STOCK_TRAINER):
            warn(
                f"Paceline leaves this Trainer as it is, because {why_not}. Its saves are not atomic, signals save "
                f"nothing, and a resume may not be exact. To accept that, set {environment.STOCK_TRAINER}=1.",
                ConfigurationWarning,
            )
        return
    mirror = None if engine.loop.observer.is_rehearsal else Mirror.from_environment()
    # The global batch applies only inside training steps, or a loader for evaluation would pass for the training one.
    accelerator._for_trainer = {"global_batch_size": engine.global_batch_size, "mirror": mirror}
    engine.global_batch_size = None
    engine.loop.weighs_losses = False
    observer = engine.loop.observer
    if observer.is_rehearsal:
        vars(trainer.args).update(
            output_dir=observer.output_path(trainer.args.output_dir), report_to=[], push_to_hub=False
        )
    _wrap_once(private.base_class())


def _wrap_once(base: Any) -> None:
    """On the class, so that what a subclass does around these two stays around them."""
    if hasattr(base.train, _MARK):
        return
    stock_train = base.train
    stock_save = getattr(base, private.SAVE)

    @functools.wraps(stock_train)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(trainer.accelerator, "_for_trainer", None) is None:
            return stock_train(trainer, *args, **kwargs)
        call = inspect.signature(stock_train).bind(trainer, *args, **kwargs)
        with Session(trainer) as session:
            call.arguments["resume_from_checkpoint"] = session.choose(call.arguments.get("resume_from_checkpoint"))
            return stock_train(*call.args, **call.kwargs)

    @functools.wraps(stock_save)
    def save(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        session = Session.of(trainer)
        stock = functools.partial(stock_save, trainer, *args, **kwargs)
        return stock() if session is None else session.save(stock)

    setattr(train, _MARK, True)
    base.train = train
    setattr(base, private.SAVE, save)
    setattr(base, private.WRITE_MODEL, exports.with_own_dtype(getattr(base, private.WRITE_MODEL)))
