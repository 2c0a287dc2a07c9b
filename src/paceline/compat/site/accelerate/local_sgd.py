"""Local SGD."""

from paceline.compat.refusals import Refused
from paceline.local_sgd import LocalSGD
