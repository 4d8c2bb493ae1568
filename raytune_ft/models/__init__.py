"""Loading, LoRA, quantising, merging and GGUF."""
