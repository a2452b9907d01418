"""Buckets: copying and mounting them, and writing changes and results back."""
