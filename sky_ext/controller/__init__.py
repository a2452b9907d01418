"""A detached process for what must happen here while nobody watches. It exits when done."""
