"""Which policies are better than the logged one, and by how much."""
