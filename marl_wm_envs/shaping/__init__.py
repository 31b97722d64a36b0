"""SOLAR's reward shaping: the gate, throttles, potentials, the search over their weights, and wrappers."""
