"""Jobs: the queue on the head, running them on each node, and their logs and results."""
