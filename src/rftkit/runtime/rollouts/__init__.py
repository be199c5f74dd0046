"""The rollouts that are under way: their states, their reports and their conversations."""
