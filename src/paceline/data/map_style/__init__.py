"""Batches of a dataset that is read by index."""
