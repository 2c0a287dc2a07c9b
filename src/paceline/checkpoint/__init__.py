"""What a checkpoint holds, when one is saved, and how it is loaded."""
