"""Files, results and buckets, on their way to a node and back."""
