"""The environment interface, the built-in rover, and adapters to other libraries."""
