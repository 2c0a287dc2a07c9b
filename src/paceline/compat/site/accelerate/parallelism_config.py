"""How ranks are divided among the kinds of parallelism."""

from paceline import ParallelismConfig
