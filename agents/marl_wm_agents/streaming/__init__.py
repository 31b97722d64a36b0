"""Takes any learner along a stream of datasets, and measures what it learns and forgets."""
