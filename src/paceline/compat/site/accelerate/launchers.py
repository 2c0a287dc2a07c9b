"""Starting ranks from Python."""

from paceline import debug_launcher, notebook_launcher
from paceline.compat.refusals import stand_ins

globals().update(stand_ins("test_launch"))
