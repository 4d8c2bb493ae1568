"""Environments that were made for other libraries: Gymnasium's, and OpenEnv servers."""
