"""The work of an export, which the stage and the `export` command share."""
