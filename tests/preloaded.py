"""What the fork server imports, so that no rank has to."""

import gc
import importlib

for name in (
    *(
        "paceline._api",
        "paceline.training.strategies.fsdp_wrap",
        "torch._dynamo",
        "torchdata.stateful_dataloader",
        "datasets",
    ),
    *("pytest", "hypothesis", "cloudpickle", "loops", "zoo"),
):
    importlib.import_module(name)

# Each child's collector would otherwise visit, and so copy, all that it inherits.
gc.freeze()
