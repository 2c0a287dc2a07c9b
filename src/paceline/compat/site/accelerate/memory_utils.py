"""The earlier name of `utils.memory`."""

from accelerate.utils.memory import *
