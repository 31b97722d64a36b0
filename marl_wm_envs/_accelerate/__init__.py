"""Makes tensor functions faster. Calling each function directly instead would change the speed alone."""
