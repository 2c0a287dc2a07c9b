"""The type in an exported model's `config.json`, which `from_pretrained` loads the weights in.

transformers writes that of the parameters. Those may be fp32 master weights, while the export has the model's own type.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.training import master_weights, wrappers

_KEYS = ("dtype", "torch_dtype")


def with_own_dtype(stock: Callable[..., Any]) -> Callable[..., Any]:
    """`Trainer`'s method that writes a model's files, followed by a correction of the config."""

    @functools.wraps(stock)
    def write_model(trainer: Any, output_dir: str | None = None, state_dict: Any = None) -> Any:
        dtype = _exported_dtype(wrappers.bare(trainer.model), state_dict or {})  # Saving empties the dict.
        result = stock(trainer, output_dir, state_dict)
        file = Path(output_dir or trainer.args.output_dir, "config.json")
        if dtype and trainer.args.should_save and file.is_file():
            config = json.loads(file.read_text())
            config |= {key: dtype for key in _KEYS if key in config}
            file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        return result

    return write_model


def _exported_dtype(model: Any, weights: dict[str, Any]) -> str | None:
    """transformers goes by the first parameter. This is its type in `weights`, if it is a master weight."""
    first = next((name for name, parameter in model.named_parameters() if parameter.is_floating_point()), "")
    first = wrappers.plain_name(first)
    is_master = first in weights and first in master_weights.own_dtypes(model)
    return str(weights[first].dtype).removeprefix("torch.") if is_master else None
