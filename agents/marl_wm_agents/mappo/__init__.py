"""MAPPO, the one bundled agent that learns by playing."""
