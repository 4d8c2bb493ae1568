"""The demos. Each is a plug-in, registered in pyproject.toml as any other package would register its own."""
