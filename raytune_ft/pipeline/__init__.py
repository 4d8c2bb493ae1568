"""The job file, stage order, keys and the run's store."""
