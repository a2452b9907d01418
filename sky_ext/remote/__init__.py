"""Reaching a node: keys, connections, its agent, file sync and the ssh config."""
