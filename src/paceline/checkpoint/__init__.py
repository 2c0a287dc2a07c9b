"""Checkpoints: their encoding, their commit, and the ranks that write them together."""
