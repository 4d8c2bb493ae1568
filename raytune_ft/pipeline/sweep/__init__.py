"""A sweep without its Ray: the space, what to try next, the record of trials, and how they are judged."""
