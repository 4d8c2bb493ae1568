"""The parts of a grpo stage: its trainer, the episodes that the policy plays, and the signs of whether it learns."""
