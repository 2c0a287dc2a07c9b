"""The things that a checkpoint holds. Each one's saving and restoring lie side by side."""
