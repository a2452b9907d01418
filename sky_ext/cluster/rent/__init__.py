"""Getting machines and giving them back: attempts, failover, claims and restarts."""
