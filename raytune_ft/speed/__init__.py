"""Prefix sharing, the loss head and the sampler. Every patch of a library lives here."""
