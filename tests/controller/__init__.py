"""The rented controller."""
