"""The provisioner contract, the registry, and one package per cloud."""
