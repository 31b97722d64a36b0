"""The trust report: where a model, and a score earned in it, can be believed."""
