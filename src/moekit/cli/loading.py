"""Loading a model as a command's options say."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING, NamedTuple

from typer import Context

if TYPE_CHECKING:
    from moekit.engine.wishes import Wishes
    from moekit.llm import LLM
    from moekit.loading import Loader
    from moekit.text.records import DatasetReader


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


def open_data(command: Context, source: str) -> "DatasetReader":
    """Check that a source begins with a text, before a model is loaded for it."""
    from moekit.text.records import DatasetReader

    reader = DatasetReader.of(source, command.params["columns"], command.params["ignore_columns"])
    next(reader.documents(), None)
    return reader
