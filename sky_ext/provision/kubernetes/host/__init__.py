"""What runs in pods. It is Python 3.8, with the standard library only."""
