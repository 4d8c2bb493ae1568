"""The environment interface and the built-in rover."""
