"""The launcher's side of buckets: checking, attaching and saving."""
