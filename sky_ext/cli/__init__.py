"""Parses arguments, prompts and draws. All else is done by the public API."""
