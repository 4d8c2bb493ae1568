"""Fine-tune a language model on Ray from one job file."""
