"""Everything that touches Ray: the local runtime, Train, Tune and actor pools."""
