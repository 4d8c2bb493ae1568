"""Tools that a model may call: their settings, the actors' service that runs them, and conversations with them."""
