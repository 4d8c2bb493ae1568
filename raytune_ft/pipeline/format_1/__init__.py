"""The migration of run folders in format 1: their keys, what their models trained on, and their known faults."""
