"""The engine behind HTTP, as OpenAI's API."""
