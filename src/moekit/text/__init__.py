"""Text in and out of a model: tokenizer, chat templates, detokenizer, parsers and grammars.

On the way in, `chat` renders a conversation with the chat template and `tokenizer` encodes it.
On the way out, `detokenizer` turns tokens into text, and `parsers` holds the reasoning parser and
the tool call parser. `structured_output` implements constrained decoding.
"""
