"""Syncs and downloads: moving files between the launcher and a node."""
