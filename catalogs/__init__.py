"""Price snapshots per cloud, and the table of GPU names."""
