"""What clusters there are: from the records, or from the clouds."""
