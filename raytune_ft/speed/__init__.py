"""Prefix sharing, the loss head and the sampler. TRL and Transformers are patched only here."""
