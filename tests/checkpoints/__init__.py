"""Checkpoints: what is saved and when, where it is kept, and what comes back."""
