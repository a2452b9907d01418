"""A cluster's life, its jobs and its limits, through the command."""
