"""Finding the blocks that a model repeats, such as a transformer's layers."""

from collections.abc import Container

from torch.nn import Module, ModuleList, Sequential


def blocks(model: Module, leaves: Container[Module] = ()) -> list[Module]:
    """The items of the outermost lists and sequences that hold several modules of one class, and nothing else.

    Nothing inside one of the `leaves` is a block. One that lies in no block is a block itself, if it can be called.
    """
    if model in leaves:
        return [model] if _can_be_called(model) else []
    items = list(model.children())
    is_list = isinstance(model, ModuleList | Sequential)
    # A list of lists has no `forward` to call: the blocks are further in.
    if is_list and len(items) > 1 and len({type(item) for item in items}) == 1 and _can_be_called(items[0]):
        return items
    return list(dict.fromkeys(block for item in items for block in blocks(item, leaves)))


def _can_be_called(module: Module) -> bool:
    return type(module).forward is not Module.forward
