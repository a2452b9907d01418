"""The rented controller's machine, and the line on which a desk's functions are called there."""
