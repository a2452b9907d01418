"""What this computer remembers: rentals, volumes and locks."""
