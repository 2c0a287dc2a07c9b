"""The groups of `Accelerator`'s methods."""
