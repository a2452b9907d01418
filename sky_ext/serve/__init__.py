"""Services: replicas that the controller keeps up, behind a gateway. See docs/services.md."""
