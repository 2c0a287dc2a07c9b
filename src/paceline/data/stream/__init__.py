"""Batches of a dataset that is read in sequence."""
