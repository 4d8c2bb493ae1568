"""Rollouts: trajectories, the samplers that write their answers, and the one loop that makes them."""
