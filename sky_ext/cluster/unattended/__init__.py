"""What the controller needs in order to rent and watch clusters with nobody present."""
