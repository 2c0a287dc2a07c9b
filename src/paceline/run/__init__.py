"""A run as a whole: what its checkpoints hold, and when they are taken."""
