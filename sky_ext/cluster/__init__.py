"""The generic launcher. It names no cloud, and reports progress as events."""
