"""Services: the proxies on a gateway, and the probe on each replica."""
