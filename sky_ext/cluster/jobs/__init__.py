"""Jobs on a cluster: submitting, following, listing and cancelling."""
