"""`selftest`: trains tiny models on the device of this machine, and checks the results."""
