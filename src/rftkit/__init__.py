"""Train the agent you already deploy with reinforcement learning."""
