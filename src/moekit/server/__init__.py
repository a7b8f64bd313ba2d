"""The HTTP server, which uses only the public interface of `LLM`.

A completion request passes through `auth`, then `endpoint`, which reads and admits it, and then
`responses`, which runs it and sends the result. Those modules do not know the wire format. That is
the job of a `codec.Codec`, and the `openai` package has the codecs for OpenAI's API.
"""
