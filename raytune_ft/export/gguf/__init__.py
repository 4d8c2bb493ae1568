"""GGUF files: writing them, and running them in llama.cpp."""
