"""Runs on the nodes: Python 3.8, standard library only, and relative imports only."""
