"""Generated cases that look for a broken promise: the crash sweep and the promise matrix."""
