"""Loading, LoRA, quantising and merging."""
