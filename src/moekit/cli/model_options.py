"""Loading a model as a command's options say."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING, NamedTuple

from typer import Context

if TYPE_CHECKING:
    from moekit.data.reader import DatasetReader
    from moekit.engine.args import EngineArgs
    from moekit.llm import LLM, LLMLoader


class ModelOptions(NamedTuple):
    model: str
    adapter: str | None
    engine_args: "EngineArgs"
    max_model_len: int | None  # tokens of cache that are enough, to leave some for a second model

    @classmethod
    def from_context(cls, command: Context, max_model_len: int | None = None) -> "ModelOptions":
        from moekit.engine.args import EngineArgs

        given = command.params
        wishes = EngineArgs(
            **{f.name: given[f.name] for f in fields(EngineArgs) if f.name in given}
        )
        return cls(given["model"], given["adapter"], wishes, max_model_len)

    def continue_on_driver(self) -> "ModelOptions":
        """Before a command reads or listens. Under torchrun, the other ranks never return."""
        if self.engine_args.world_size > 1:
            from moekit.llm import run_worker_unless_driver

            run_worker_unless_driver(self.engine_args)
        return self

    def build_loader(self) -> "LLMLoader":
        """For a command that works with text."""
        from moekit.llm import LLMLoader

        self.continue_on_driver()
        loader = LLMLoader(self.model, self.engine_args, self.adapter)
        loader.input_processor.require_tokenizer()
        if self.max_model_len and self.max_model_len < loader.memory_plan.max_model_len:
            return LLMLoader(
                self.model, replace(self.engine_args, context=self.max_model_len), self.adapter
            )
        return loader

    def load(self) -> "LLM":
        return self.build_loader().load()

    def load_comparison_model(self, against: str) -> "LLM":
        """The same model in another weight format, or another model."""
        from moekit.checkpoint.quant_config import GPU_WEIGHT_FORMATS

        if against in GPU_WEIGHT_FORMATS:
            return self._replace(engine_args=replace(self.engine_args, weights=against)).load()
        return self._replace(model=against, adapter=None).load()


def open_dataset(command: Context, source: str) -> "DatasetReader":
    """Check that a source begins with a text, before a model is loaded for it."""
    from moekit.data.reader import DatasetReader

    reader = DatasetReader.from_data(
        source, command.params["columns"], command.params["ignore_columns"]
    )
    next(reader.iter_documents(), None)
    return reader
