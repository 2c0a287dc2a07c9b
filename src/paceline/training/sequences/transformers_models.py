"""transformers' models on split sequences. No other file of this package names anything of that library.

Such a model makes its attention masks from the tokens that it is given. While sequences are split, the functions that
make them work on the whole sequence instead, so padding, sliding windows and packed documents stay as they are. What a
model would otherwise get wrong with no error, its positions and the shift of its labels, is checked at each call.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.core.errors import ConfigurationError, UnsupportedError
from paceline.distributed.process import Runtime
from paceline.training.sequences import attention
from paceline.training.sequences.watch import SequenceWatch

_IGNORED = -100
_BY_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", "attention", "moe", "mlp")
"""The `layer_types` in which tokens meet in attention or not at all."""
_ROPE_BY_LENGTH = ("dynamic", "longrope")


def found_in(model: Module) -> list[Any]:
    """The outermost of transformers' models in this one. peft's wrappers count as the model that they hold."""
    if hasattr(getattr(model, "config", None), "_attn_implementation"):
        return [model]
    return [found for child in model.children() for found in found_in(child)]


class TransformersModels:
    """One block of `maybe_context_parallel`."""

    def __init__(self, group: Runtime, watch: SequenceWatch) -> None:
        self._group = group
        self._watch = watch
        self._shift_labels: Tensor | None = None
        """Those of the call in progress."""
        self._follows_mixing = watch.follows_mixing

    @contextmanager
    def adapted(self, models: list[Any]) -> Iterator[None]:
        """Check the calls of these models, and have every model's masks made for the whole sequence."""
        with ExitStack() as stack:
            for model in models:
                _check_config(model)
                stack.enter_context(model.register_forward_pre_hook(self._before_call, with_kwargs=True))
                stack.enter_context(model.register_forward_hook(self._after_call, with_kwargs=True))
            if masking := sys.modules.get("transformers.masking_utils"):
                stack.enter_context(_wrapped(masking.ALL_MASK_ATTENTION_FUNCTIONS, "sdpa", self._make_mask))
                for name in ("find_packed_sequence_indices", "remap_positions_for_packed_sequence"):
                    if hasattr(masking, name):
                        stack.enter_context(_wrapped(vars(masking), name, self._with_whole_positions))
            yield

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs if args else kwargs
        self._shift_labels = given.get("shift_labels")
        self._watch.follows_mixing = False  # These models compute much that no loss uses, such as a pooled output.
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if tokens is not None:
            _check_call(model, given, tokens.shape[1] * self._group.size)
        is_causal = model.can_generate() and not model.config.is_encoder_decoder
        if is_causal and given.get("labels") is not None and self._shift_labels is None:
            raise ConfigurationError(
                "Inside maybe_context_parallel a language model would shift its labels within each stretch, and lose "
                "one at each cut. Pass shift_labels=F.pad(labels, (0, 1), value=-100)[:, 1:] too, made before the "
                "block and listed in its buffers."
            )
        if given.get("position_ids") is not None:
            return args, kwargs
        if tokens is None or not _rope_settings(model.config) or model.config.sub_configs:
            raise ConfigurationError(
                f"Inside maybe_context_parallel, {type(model).__name__} would number each stretch's tokens from the "
                "start. Pass position_ids, made for the whole sequence and listed in the block's buffers."
            )
        first = self._group.rank * tokens.shape[1]
        return args, kwargs | {"position_ids": torch.arange(first, first + tokens.shape[1], device=tokens.device)[None]}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_call(self, model: Any, _: Any, kwargs: dict[str, Any], output: Any) -> None:
        shift_labels = self._shift_labels
        self._shift_labels = None
        self._watch.follows_mixing = self._follows_mixing
        _check_head(model, output)
        positions = kwargs.get("position_ids")
        if positions is not None and not self._watch.has_read(positions):
            raise UnsupportedError(
                f"{type(model).__name__} ignores position_ids, and so would number each stretch's tokens from the "
                "start. Leave out context parallelism for this model."
            )
        has_loss = getattr(output, "loss", None) is not None and model.can_generate()
        if has_loss and shift_labels is not None and not self._watch.has_read(shift_labels):
            raise UnsupportedError(
                f"{type(model).__name__} ignores shift_labels, so its loss on a split sequence is wrong. Leave out the "
                "labels, and compute the loss from its logits."
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _make_mask(self, stock: Callable[..., Any], **arguments: Any) -> Tensor | None:
        ranks = self._group.size
        arguments["kv_length"] *= ranks
        if "q_length" in arguments:
            arguments["q_length"] *= ranks
        if (places := arguments.get("cache_position")) is not None:  # Before version 5.4.
            arguments["cache_position"] = torch.arange(len(places) * ranks, device=places.device)
        if (padding := arguments.get("attention_mask")) is not None:
            padding = attention.joined(self._group, padding, -1)
            is_causal = arguments.get("allow_is_causal_skip", False)
            arguments["attention_mask"] = None if is_causal and self._has_no_effect(padding) else padding
        mask: Tensor | None = stock(**arguments)
        return mask

    def _has_no_effect(self, padding: Tensor) -> bool:
        """Under causal attention only padding sees the padding at an end. A mask would take the length squared."""
        if self._shift_labels is None or not torch.is_grad_enabled():
            return False
        with self._watch.not_reading():
            is_scored = attention.joined(self._group, self._shift_labels != _IGNORED, -1)
        is_at_end = (padding[:, 1:] <= padding[:, :-1]).all()
        return bool(is_at_end and is_scored.shape == padding.shape and not (is_scored & ~padding).any())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _with_whole_positions(self, stock: Callable[..., Any], *arguments: Any) -> Any:
        with self._watch.not_reading():
            return stock(*arguments[:-1], attention.joined(self._group, arguments[-1], -1))


def _check_config(model: Any) -> None:
    config = model.config
    if config._attn_implementation != "sdpa":
        raise ConfigurationError(
            f"Context parallelism works through scaled_dot_product_attention, but {type(model).__name__} uses "
            f"{config._attn_implementation!r}. Load it with attn_implementation='sdpa'."
        )
    layers = getattr(config.get_text_config(), "layer_types", None) or ()
    if other := next((layer for layer in layers if layer not in _BY_ATTENTION), None):
        raise UnsupportedError(
            f"{type(model).__name__} has layers of the type {other!r}, in which tokens meet outside "
            "scaled_dot_product_attention. They would see only their own stretch, so leave out context parallelism."
        )
    settings = str(_rope_settings(config.get_text_config()))
    if kind := next((kind for kind in _ROPE_BY_LENGTH if repr(kind) in settings), None):
        raise UnsupportedError(
            f"Rotary embeddings of the type {kind!r} depend on the last position, which differs between the stretches "
            "of a split sequence. Use a fixed scaling, such as 'yarn', or leave out context parallelism."
        )


def _check_call(model: Any, given: dict[str, Any], length: int) -> None:
    config = model.config.get_text_config()
    if getattr(config, "attn_temperature_tuning", False) and length >= getattr(config, "floor_scale", 0):
        raise UnsupportedError(
            f"{type(model).__name__} has attn_temperature_tuning, which numbers each stretch's tokens from the start "
            f"whatever position_ids says. That changes a sequence of {length} tokens. Keep sequences shorter than the "
            "config's floor_scale, or leave out context parallelism."
        )
    has_decoder_inputs = any(given.get(name) is not None for name in ("decoder_input_ids", "decoder_inputs_embeds"))
    if model.config.is_encoder_decoder and not has_decoder_inputs:
        raise ConfigurationError(
            f"Inside maybe_context_parallel, {type(model).__name__} would make its decoder's inputs by a shift within "
            "each stretch. Pass decoder_input_ids, made before the block and listed in its buffers."
        )


def _check_head(model: Any, output: Any) -> None:
    """A head that scores a whole sequence, or picks one of its tokens, would do that for the stretch."""
    logits = getattr(output, "logits", None)
    is_pooled = isinstance(logits, Tensor) and logits.ndim < 3 and not model.can_generate()
    has_loss = getattr(output, "loss", None) is not None
    if is_pooled or (has_loss and any(hasattr(output, name) for name in ("start_logits", "seq_relationship_logits"))):
        raise UnsupportedError(
            f"The head of {type(model).__name__} gives one answer for a whole sequence, and inside "
            "maybe_context_parallel it sees only a stretch. Context parallelism needs a loss that is a mean over "
            "tokens, so leave it out for this model."
        )


def _rope_settings(config: Any) -> list[Any]:
    settings = (getattr(config, name, None) for name in ("rope_parameters", "rope_scaling", "rope_theta"))
    return list(filter(None, settings))


@contextmanager
def _wrapped(functions: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    stock = functions[name]
    functions[name] = partial(wrapper, stock)
    try:
        yield
    finally:
        del functions[name]  # In one of transformers' interfaces, this uncovers what has been registered.
        if functions.get(name) is not stock:
            functions[name] = stock
