"""The bytes of checkpoints: their format, where they go, and how the ranks write them together."""
