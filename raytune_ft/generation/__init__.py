"""The `generate` stage, which makes training data: its settings, the answers, and the choice among them."""
