"""`Trainer` with context parallelism. Its own steps enter `maybe_context_parallel`; this checks and completes them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from paceline.core import nested
from paceline.core.errors import ConfigurationError
from paceline.distributed import collectives
from paceline.training.sequences import attention
from paceline.training.sequences.splitter import SequenceSplitter

_MARK = "_paceline_joins_stretches"


def adopt(accelerator: Any, base: Any) -> None:
    """Get a trainer's new accelerator ready, if it splits sequences. `base` is the class `Trainer`."""
    ranks = accelerator._engine.topology.sequence.size
    if ranks == 1:
        return
    accelerator._engine.sequences.follows_mixing = False
    # For `sp_size`, `Trainer` would call DeepSpeed's own functions.
    shown = replace(accelerator.parallelism_config, cp_size=ranks, cp_backend="torch", sp_size=1)
    accelerator.parallelism_config = vars(accelerator.state)["parallelism_config"] = shown
    if not hasattr(base.prediction_step, _MARK):
        base.prediction_step = _on_whole_sequences(base.prediction_step)


def checked_step(trainer: Any, stock: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`training_step`. It raises, before the optimizer's step, unless the stretches' losses add up to the whole one."""
    engine = trainer.accelerator._engine
    if engine.topology.sequence.size == 1:
        return stock(model, inputs, *args, **kwargs)
    _refuse_for(trainer, _fault_in_settings(trainer, inputs))
    blocks = engine.sequences.blocks
    loss = stock(model, inputs, *args, **kwargs)
    _refuse_for(trainer, _fault_in_step(engine.sequences, blocks, inputs))
    return loss


def _fault_in_settings(trainer: Any, inputs: Any) -> str | None:
    if "labels" not in inputs:
        return "its batches have no labels"
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None:
        return "label smoothing and compute_loss_func would shift the labels within each stretch"
    return None if trainer.model_accepts_loss_kwargs else "its model does not take num_items_in_batch"


def _fault_in_step(splitter: SequenceSplitter, blocks_before: int, inputs: Any) -> str | None:
    if splitter.blocks == blocks_before:
        return "its training_step does not enter maybe_context_parallel"
    if "shift_labels" not in inputs or not splitter.has_read(inputs["shift_labels"]):
        return "its loss does not use the batch's shift_labels"
    if "labels" not in inputs or (inputs["labels"] is not inputs["input_ids"] and splitter.has_read(inputs["labels"])):
        return "its loss uses the batch's labels, which can only be shifted within each stretch"
    return None


def _refuse_for(trainer: Any, cause: str | None) -> None:
    if cause is not None:
        raise ConfigurationError(
            f"This {type(trainer).__name__} cannot split sequences, because {cause}. Context parallelism needs a "
            "causal language model's own loss. Leave out cp_size and sp_size, or write the loop yourself, with "
            "backward(loss, weight=...)."
        )


def _on_whole_sequences(stock: Callable[..., Any]) -> Callable[..., Any]:
    """`Trainer` evaluates on stretches too, and would report one of them as the sample."""

    @functools.wraps(stock)
    def prediction_step(trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        engine = getattr(trainer.accelerator, "_engine", None)
        if engine is None or engine.topology.sequence.size == 1:
            return stock(trainer, model, inputs, *args, **kwargs)
        group = engine.topology.sequence
        blocks = engine.sequences.blocks
        # The caller's tensors stay whole.
        loss, logits, labels = stock(trainer, model, nested.map_tensors(torch.Tensor.detach, inputs), *args, **kwargs)
        if engine.sequences.blocks == blocks:
            return loss, logits, labels
        stretch = inputs["input_ids"].shape[1] // group.size

        def joined(tensor: torch.Tensor) -> torch.Tensor:
            return attention.joined(group, tensor, 1) if tensor.shape[1:2] == (stretch,) else tensor

        return collectives.reduce(group, loss, "mean", 1.0), nested.map_tensors(joined, logits), labels

    setattr(prediction_step, _MARK, True)
    return prediction_step
