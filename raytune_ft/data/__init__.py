"""Readers, row shapes, chat rendering and loss masks."""
