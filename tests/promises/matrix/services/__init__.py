"""The part of the promise matrix in which the work is a service's replicas."""
