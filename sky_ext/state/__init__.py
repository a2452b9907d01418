"""What this computer remembers: its records in SQLite, their transitions, and the locks."""
