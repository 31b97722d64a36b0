"""Learning by play: batches of environments, the rounds collected in them, and what identifies them in a run."""
