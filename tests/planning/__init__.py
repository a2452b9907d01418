"""From a task file to a ranked plan, before anything is rented."""
