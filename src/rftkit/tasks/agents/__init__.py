"""The built-in agents, with their tools and their rewards."""
