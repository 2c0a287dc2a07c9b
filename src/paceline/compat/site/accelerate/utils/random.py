"""Seeding RNGs, and making them equal across ranks."""

from paceline import set_seed
from paceline.compat.operations import synchronize_rng_state, synchronize_rng_states
