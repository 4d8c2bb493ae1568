"""Storage: one interface over a folder or a URI."""
