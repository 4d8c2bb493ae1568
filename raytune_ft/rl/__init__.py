"""GRPO's parts: the trainer, its rollout functions, rewards for a round, and checks that it can learn."""
