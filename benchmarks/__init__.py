"""The fast path against plain TRL. Start with `python -m benchmarks.run --help`."""
