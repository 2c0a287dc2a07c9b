"""Prepared models, optimizers and schedulers, and the loop that drives them."""
