"""The rented controller: its machine, the calls to it, and the mirror of what it says."""
