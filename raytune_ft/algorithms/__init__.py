"""The training algorithms: one file each, with its settings beside its code."""
