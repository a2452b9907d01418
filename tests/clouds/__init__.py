"""Each provisioner against its fake, the kit that they share, and plugins."""
