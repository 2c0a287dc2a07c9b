"""Hooks around a module's `forward`."""

from paceline.hooks import *
