"""Learning along a stream: `run_stream`, and the strategies against forgetting."""
