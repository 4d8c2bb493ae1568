"""The job file: loading, overrides, schema and cluster profiles. Nothing here imports a heavy library."""
