"""Loading a model for a command that measures it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from moekit.llm import LLM


class Loading(NamedTuple):
    model: str
    adapter: str | None
    weights: str
    device: str
    threads: int | None
    memory: str | None
    room: int | None = None  # tokens of cache that are enough, to leave some for a second model

    def load(self) -> "LLM":
        from moekit.engine.placement import Wishes
        from moekit.llm import Loader

        wishes = Wishes(self.weights, self.device, threads=self.threads, memory=self.memory)
        loader = Loader(self.model, wishes, self.adapter)
        loader.prompts.require_tokenizer()
        if self.room and self.room < loader.placement.context:
            loader = Loader(self.model, replace(wishes, context=self.room), self.adapter)
        return loader.load()

    def other(self, against: str) -> "LLM":
        """The same model in another weight format, or another model."""
        from moekit.checkpoint.formats import GPU_FORMATS

        if against in GPU_FORMATS:
            return self._replace(weights=against).load()
        return self._replace(model=against, adapter=None).load()


def require_data(sources: Sequence[str]) -> None:
    """That each begins with a text, before a model is loaded for it."""
    from moekit.text.layouts import known_names, running_text
    from moekit.text.records import naming, read_records

    for source in sources:
        if record := next(read_records(source, known_names), None):
            with naming(record):
                running_text(record.fields)
