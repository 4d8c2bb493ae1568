"""Rewards for an agent that fixes GPU memory incidents."""
