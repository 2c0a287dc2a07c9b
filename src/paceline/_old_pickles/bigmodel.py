"""Offloaded models, their hooks, and the functions for big models."""

from paceline._old_pickles.tables import Moved, Upgrades, now_in

MOVED: Moved = {
    "paceline.bigmodel.shortcut": now_in("bigmodel.cpu_fast_path", "Shortcut", "keep_pages"),
    "paceline.bigmodel.memory": now_in(
        "bigmodel.budgets", "get_max_memory", "host_memory", "container_room", "get_balanced_memory"
    ),
    "paceline.bigmodel.maps": now_in(
        "bigmodel.device_map",
        "lookup",
        "place",
        "is_within",
        "some",
        "main_device",
        "check_devices",
        "left_out",
        "check_device_map",
        "clean_device_map",
    ),
    "paceline.bigmodel.loading": now_in("bigmodel.load_checkpoint", "Step", "Plan", "load_checkpoint_in_model"),
}

UPGRADES: Upgrades = {}
