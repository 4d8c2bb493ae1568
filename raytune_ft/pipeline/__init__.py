"""Stage order, keys and the run's store."""
