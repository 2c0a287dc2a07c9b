"""Giving the hooks of a model that is already offloaded the values of another checkpoint."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import offload
from paceline.bigmodel.align import offloaded_sources, offloading_hooks
from paceline.bigmodel.dotted_names import join
from paceline.bigmodel.ties import aliases
from paceline.config.options import StrPath


def lies_on_disk(weights: Mapping[str, Tensor], key: str) -> bool:
    """Whether a hook reads this weight from a file. The file itself is not looked at, since it may be gone."""
    dataset, name = offload.origin(weights, key)
    return isinstance(dataset, offload.OffloadedWeightsLoader) and name not in dataset.state_dict


def values_that_stay(model: Module, replaced: set[str]) -> dict[str, Tensor]:
    """Copies of the offloaded tensors that the checkpoint lacks."""
    sources = offloaded_sources(model)
    return {name: weights[key].clone() for name, (weights, key) in sources.items() if name not in replaced}


def serve(model: Module, in_memory: dict[str, Tensor], index: offload.Index, folder: StrPath | None) -> None:
    """Have each hook lend these values from now on, and let go of the tensors that have become resident."""
    weights = offload.OffloadedWeightsLoader(in_memory, folder, index)
    weights.aliases = aliases(model)
    for name in index:  # Now, so that files that are replaced later are noticed.
        weights.locate(name)
    for path, module in model.named_modules():
        for hook in offloading_hooks(module):
            hook.weights_map = offload.PrefixedDataset(weights, f"{path}." if path else "")
            hook._names = [name for name in hook._names if join(path, name) in weights]
            if hook._prefetcher:
                hook._prefetcher.forget()
