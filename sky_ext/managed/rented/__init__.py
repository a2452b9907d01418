"""Managed jobs on the rented controller: routing to it, its desk, and the mirror of its news."""
