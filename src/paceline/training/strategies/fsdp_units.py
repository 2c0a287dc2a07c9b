"""Which modules FSDP gathers as one. Such a module is a *unit*."""

from collections import Counter
from collections.abc import Callable

from torch.nn import Module


def choose(model: Module, policy: Callable[..., bool] | None) -> list[Module]:
    """The modules below `model` that torch's kind of policy picks, each before those around it."""
    if policy is None:
        return []
    units: list[Module] = []
    uses = parameter_uses(model)

    def visit(module: Module) -> int:
        """Returns how many values are in units now."""
        size = sum(parameter.numel() for parameter in module.parameters())
        if not policy(module=module, recurse=True, nonwrapped_numel=size):
            return 0
        taken = sum(map(visit, module.children()))
        runs = module is not model and type(module).forward is not Module.forward and module not in units
        may_be_unit = runs and size > taken and is_untied(module, uses)
        if may_be_unit and policy(module=module, recurse=False, nonwrapped_numel=size - taken):
            units.append(module)
            return size
        return taken

    visit(model)
    return units


def batch_norms(model: Module) -> list[Module]:
    """Their statistics stay in fp32, and so must their weights."""
    norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
    return [module for module in norms if list(module.parameters())]


def parameter_uses(module: Module) -> Counter[int]:
    """Under how many names a module holds each parameter, by the parameter's id."""
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def is_untied(module: Module, uses_in_model: Counter[int]) -> bool:
    """Whether no weight of `module` is tied to one outside it. Tied ones must be gathered together."""
    return all(count == uses_in_model[key] for key, count in parameter_uses(module).items())
