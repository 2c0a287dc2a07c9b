"""Errors, configuration, nested batches, seeds and the shared step state."""
