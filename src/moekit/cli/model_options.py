"""The options that choose a model and say how to load it, shared by most commands."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from moekit import DEFAULT_MODEL

if TYPE_CHECKING:
    from moekit.engine.args import EngineArgs
    from moekit.llm import LLM, LLMLoader

PARALLEL_OPTIONS = ("expert_parallel", "tensor_parallel")
"""The options to exclude from a command that runs in a single process."""


def _option(description: str, *flags: str, **bounds: Any) -> Any:
    return Option(*flags, help=description, rich_help_panel="Model", **bounds)


@dataclass(frozen=True)
class ModelOptions:
    """The model's options, which a command takes through `option_group`."""

    model: Annotated[
        str,
        _option(
            "The model to load: a folder, a GGUF file, or a Hugging Face id, which may be "
            "written id:Q4_K_M or id@revision.",
            "--model",
            "-m",
        ),
    ] = DEFAULT_MODEL
    adapter: Annotated[
        str | None,
        _option(
            "Apply this LoRA adapter to the model. To use the adapter's own base model, pass "
            "the adapter to -m instead."
        ),
    ] = None
    weights: Annotated[
        str, _option("The weight format: auto, f32, bf16, q8, q4 or, on a GPU, fp8.")
    ] = "auto"
    device: Annotated[str, _option("The device to run on: auto, cpu, cuda or cuda:N.")] = "auto"
    context: Annotated[
        int | None,
        _option(
            "The maximum sequence length in tokens, which also limits the KV cache. The default "
            "is the model's own, or as much as fits.",
            "--context",
            min=1,
        ),
    ] = None
    threads: Annotated[
        int | None,
        _option(
            "The number of CPU threads. The default is one for each core that this process may "
            "use.",
            min=1,
            max=1024,
        ),
    ] = None
    memory: Annotated[
        str | None,
        _option(
            "The memory budget for the weights and the KV cache, such as 12GB. Experts that do "
            "not fit are offloaded."
        ),
    ] = None
    expert_parallel: Annotated[
        int, _option("Distribute whole experts over this many devices.", min=1)
    ] = 1
    tensor_parallel: Annotated[
        int, _option("Shard the attention heads and each expert over this many devices.", min=1)
    ] = 1

    def to_engine_args(self) -> "EngineArgs":
        """Validate the options, and return those that configure the engine."""
        from moekit.engine.args import EngineArgs

        return EngineArgs(
            weights=self.weights,
            device=self.device,
            context=self.context,
            threads=self.threads,
            memory=self.memory,
            expert_parallel=self.expert_parallel,
            tensor_parallel=self.tensor_parallel,
        )

    def continue_on_driver(self) -> None:
        """Return only on the driver. Under torchrun, the other ranks become workers here.

        Call this before reading stdin or binding a port, which only the driver may do.
        """
        engine_args = self.to_engine_args()
        if engine_args.world_size > 1:
            from moekit.llm import run_worker_unless_driver

            run_worker_unless_driver(engine_args)

    def build_loader(self, max_model_len: int | None = None) -> "LLMLoader":
        """Prepare to load the model, which must have a tokenizer.

        `max_model_len` is a context that is long enough for the command. It caps the KV cache,
        which leaves memory for a second model.
        """
        from moekit.llm import LLMLoader

        self.continue_on_driver()
        engine_args = self.to_engine_args()
        loader = LLMLoader(self.model, engine_args, self.adapter)
        loader.input_processor.require_tokenizer()
        if max_model_len and max_model_len < loader.memory_plan.max_model_len:
            return LLMLoader(self.model, replace(engine_args, context=max_model_len), self.adapter)
        return loader

    def load(self, max_model_len: int | None = None) -> "LLM":
        return self.build_loader(max_model_len).load()

    def load_comparison_model(self, against: str, max_model_len: int) -> "LLM":
        """Load what `--against` names: this model in another weight format, or another model."""
        from moekit.checkpoint.quant_config import GPU_WEIGHT_FORMATS

        if against in GPU_WEIGHT_FORMATS:
            return replace(self, weights=against).load(max_model_len)
        return replace(self, model=against, adapter=None).load(max_model_len)
