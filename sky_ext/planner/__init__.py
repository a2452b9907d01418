"""A Task and the clouds' offers become a ranked Plan."""
