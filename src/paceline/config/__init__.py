"""The settings that an `Accelerator` takes, and the environment's variables."""
