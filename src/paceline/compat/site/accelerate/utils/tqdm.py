"""A progress bar that shows once on each machine."""

from paceline import tqdm
