"""Starting ranks from Python."""

from paceline import debug_launcher, notebook_launcher
