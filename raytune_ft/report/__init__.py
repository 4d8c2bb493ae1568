"""The page of a run or a sweep, and pictures of episodes."""
