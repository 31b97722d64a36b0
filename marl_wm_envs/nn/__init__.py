"""Network parts shared by the world model and the agents."""
