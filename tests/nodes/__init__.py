"""What a task finds on a node: the default images, real engines and a real VM."""
