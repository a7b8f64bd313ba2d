"""Loading a model as a command's options say."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, NamedTuple

from typer import Context

if TYPE_CHECKING:
    from moekit.engine.wishes import Wishes
    from moekit.llm import LLM
    from moekit.loading import Loader


class Loading(NamedTuple):
    model: str
    adapter: str | None
    wishes: "Wishes"
    room: int | None  # tokens of cache that are enough, to leave some for a second model

    @classmethod
    def of(cls, command: Context, room: int | None = None) -> "Loading":
        from moekit.engine.wishes import Wishes

        given = command.params
        wishes = Wishes(**{f.name: given[f.name] for f in fields(Wishes) if f.name in given})
        return cls(given["model"], given["adapter"], wishes, room)

    def on_first_rank(self) -> "Loading":
        """Before a command reads or listens. Under torchrun, the other ranks never return."""
        if self.wishes.ranks > 1:
            from moekit.loading import lead_or_follow

            lead_or_follow(self.wishes)
        return self

    def loader(self) -> "Loader":
        """For a command that works with text."""
        from moekit.loading import Loader

        self.on_first_rank()
        loader = Loader(self.model, self.wishes, self.adapter)
        loader.prompts.require_tokenizer()
        if self.room and self.room < loader.placement.context:
            return Loader(self.model, replace(self.wishes, context=self.room), self.adapter)
        return loader

    def load(self) -> "LLM":
        return self.loader().load()

    def other(self, against: str) -> "LLM":
        """The same model in another weight format, or another model."""
        from moekit.checkpoint.formats import GPU_FORMATS

        if against in GPU_FORMATS:
            return self._replace(wishes=replace(self.wishes, weights=against)).load()
        return self._replace(model=against, adapter=None).load()


def require_data(sources: Sequence[str]) -> None:
    """That each begins with a text, before a model is loaded for it."""
    from moekit.text.layouts import known_names, running_text
    from moekit.text.records import naming, read_records

    for source in sources:
        if record := next(read_records(source, known_names), None):
            with naming(record):
                running_text(record.fields)
