"""Parses arguments, prompts and draws. The logic is in sky_ext.cluster."""
