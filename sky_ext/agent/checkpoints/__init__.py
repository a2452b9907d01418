"""A job's checkpoints on its nodes: when to save its folder, holding it still, and restoring."""
