"""Prepared loaders and their positions."""

from paceline._old_pickles.tables import Moved, Upgrades, now_in

MOVED: Moved = {
    "paceline.data.layout": now_in("data.spec", Options="LoaderOptions"),
    "paceline.data.progress": now_in("data.cursor", Progress="Cursor"),
    "paceline.data.position": now_in("data.state", "Mark", "Carry", "Position", "Shape", "LoaderState"),
}

UPGRADES: Upgrades = {}
