"""The part of the promise matrix in which the jobs have checkpoints."""
