"""`marl-wm sweep`: many runs, side by side, and their table."""
