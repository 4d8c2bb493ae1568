"""The sampler: generation that runs each distinct token once, and gives the tokens that `generate` gives."""
