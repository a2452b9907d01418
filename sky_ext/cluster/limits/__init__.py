"""The launcher's side of the limits that nodes enforce."""
