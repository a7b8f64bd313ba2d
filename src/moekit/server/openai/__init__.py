"""The codecs for OpenAI's chat completions and completions APIs."""
