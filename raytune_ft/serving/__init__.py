"""A model behind OpenAI's chat API, or in a conversation at the terminal."""
