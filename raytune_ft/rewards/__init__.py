"""The reward interface, the built-in rewards, and their audit."""
