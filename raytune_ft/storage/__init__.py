"""Where a run lies: a folder, or a URI with a local mirror."""
