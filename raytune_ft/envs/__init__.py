"""The environment interface, episodes, and adapters to other libraries."""
