"""What a checkpoint records of an optimizer beside its state, and what a load concludes from that.

| Key | Holds |
|---|---|
| `names` | for each group, its parameters' names in `Prepared.named_parameters()`, or None for one of no model |
| `dtypes` | each parameter's dtype |
| `options` | for each group, the learning rate and the like that the script had built it with |
| `hidden` | what `hidden_state.capture` gave |
| `handed_out` | as in `Origin` |
"""

from typing import Any

from torch.nn import Parameter

from paceline.checkpoint import fit
from paceline.training import hidden_state
from paceline.training.optimizer import PreparedOptimizer, parameters_of
from paceline.training.origin import Options, options_of

Record = dict[str, Any]


def of(optimizer: PreparedOptimizer, named: dict[str, Parameter]) -> Record:
    """An optimizer's record."""
    return of_parameters(optimizer, named) | of_options(optimizer)


def of_parameters(optimizer: PreparedOptimizer, named: dict[str, Parameter]) -> Record:
    """The entries that change only with its parameters."""
    dtypes = [str(parameter.dtype) for parameter in parameters_of(optimizer)]
    return {"names": _names(optimizer.param_groups, named), "dtypes": dtypes}


def of_options(optimizer: PreparedOptimizer) -> Record:
    """The other entries."""
    origin = optimizer._origin
    return {
        "options": origin.options_in_force(optimizer.param_groups),
        "hidden": hidden_state.capture(optimizer.optimizer, origin.numbers),
        "handed_out": origin.handed_out,
    }


def added_groups(
    number: int, optimizer: PreparedOptimizer, record: Record, named: dict[str, Parameter]
) -> list[list[Parameter]]:
    """The parameters of each group that the saving run had added. Raises if the groups are otherwise not the same."""
    then = [len(names) for names in record["names"]]
    now = [len(group["params"]) for group in optimizer.param_groups]
    later = record["names"][len(now) :]
    present = set(map(id, parameters_of(optimizer)))
    were_added = len(now) >= len(record["options"]) > 0
    if were_added and all(name in named and id(named[name]) not in present for names in later for name in names):
        now += map(len, later)
    fit.check_groups(number, then, now)
    return [[named[name] for name in names] for names in later]


def saved_places(parameters: list[Any], record: Record, named: dict[str, Parameter]) -> list[int] | None:
    """Where each parameter was at the save, if the same ones are now in another order, as when they come from a set."""
    then = [name for names in record["names"] for name in names]
    (now,) = _names([{"params": parameters}], named)
    if then == now or None in then or set(then) != set(now):
        return None
    places = {name: place for place, name in enumerate(then)}
    return [places[name] for name in now]


def changed_options(number: int, optimizer: PreparedOptimizer, record: Record | None, saved_groups: Any) -> list[str]:
    """The warning that the script now asks for another learning rate or the like, and that a load overrides it."""
    asked, before = _asked_now_and_then(optimizer, record, saved_groups)
    changes = [
        f"{name}={now[name]} in group {place}, where the saved run had {then[name]}"
        for place, (now, then) in enumerate(zip(asked, before, strict=False))
        for name in now
        if name in then and now[name] != then[name]
    ]
    if not changes:
        return []
    return [
        f"The script builds optimizer {number} with {'; '.join(changes[:3])}. The checkpoint's value is used, as in "
        "PyTorch. To change it, call resume(hyperparameters='script'), or set it after the load: in param_groups, and "
        "a rate also in a scheduler's base_lrs."
    ]


def _asked_now_and_then(
    optimizer: PreparedOptimizer, record: Record | None, saved_groups: Any
) -> tuple[list[Options], list[Options]]:
    asked = [dict(options) for options in optimizer._origin.options]
    before: list[Options] = [dict(options) for options in record["options"]] if record else [{} for _ in asked]
    # A scheduler that was built after `prepare` has left its mark since, and so has one in an older checkpoint.
    for now, then, group, saved in zip(asked, before, optimizer.param_groups, saved_groups, strict=False):
        if "initial_lr" in group and "initial_lr" in saved and then.get("lr", now.get("lr")) == now.get("lr"):
            is_as_built = options_of(group)["lr"] == now.get("lr") and record
            if not is_as_built:
                now["lr"] = options_of(group)["lr"]
                then["lr"] = options_of(saved)["lr"]
    return asked, before


def _names(groups: list[dict[str, Any]], named: dict[str, Parameter]) -> list[list[str | None]]:
    names = {id(parameter): name for name, parameter in reversed(named.items())}
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in groups]
