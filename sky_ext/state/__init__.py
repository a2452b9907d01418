"""What this machine remembers: cluster records, history, volumes and locks."""
