"""Held-out scores for any model."""
