"""What a stage is, its folder and its result: what a user's own stage builds on."""
