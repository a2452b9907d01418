"""A task file becomes a validated, immutable Task."""
