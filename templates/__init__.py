"""Node templates, and the scripts that run on nodes before the agent does."""
