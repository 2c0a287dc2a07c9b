"""Trackers."""

from paceline._old_pickles.tables import Moved, Upgrades, now_in

MOVED: Moved = {
    "paceline.tracking.choose": now_in("tracking.registry", "LoggerType", "filter_trackers", "get_available_trackers"),
}

UPGRADES: Upgrades = {}
