"""The one training loop, its checkpoints, and the folder in which it leaves its record."""
