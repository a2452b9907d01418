"""The real controller in a simulated world, through seeded histories of things going wrong."""
