"""moekit as a model of lm-evaluation-harness. Importing this registers it as `moekit`."""

import inspect
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  (it registers its own only if the registry is empty)
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from moekit import DEFAULT_MODEL, console
from moekit.errors import MoekitError
from moekit.evaluation.perplexity import opening_token, perplexity
from moekit.evaluation.scoring import answers, log_likelihoods
from moekit.llm import LLM
from moekit.loading import load

MAX_TOKENS = 256
"""Of an answer whose task sets no limit, as in the harness's other back ends."""


@register_model("moekit")
class MoekitLM(TemplateLM):
    """`pretrained` is a loaded model or a name, and the other keywords are `moekit.load`'s."""

    def __init__(
        self,
        pretrained: LLM | str = DEFAULT_MODEL,
        max_length: int | None = None,
        seed: int = 0,
        batch_size: object = None,  # the engine makes its own batches
        max_batch_size: object = None,
        trust_remote_code: object = None,  # a checkpoint's code is never run
        **options: Any,
    ) -> None:
        super().__init__()
        self.llm = pretrained if isinstance(pretrained, LLM) else _load(pretrained, options)
        self.cut = 0  # prompts that have lost their start
        self.max_length, self._seed = min(max_length or self.llm.context, self.llm.context), seed
        self._tokenizer = self.llm.prompts.require_tokenizer()

    @property
    def eot_token_id(self) -> int:
        return opening_token(self.llm)

    @property
    def tokenizer_name(self) -> str:
        return str(self.llm.identity["model"]).replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is False:
            return self._tokenizer.encode_markup(string)
        return self._tokenizer.encode_prompt(string)

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:
            raise MoekitError(
                "This task begins the assistant's answer. Run it with no chat template."
            )
        return self._tokenizer.decode(self.llm.prompts.conversation(chat_history))

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [
            (self._fitted(context, len(ending) - 1), ending) for _, context, ending in requests
        ]
        return log_likelihoods(self.llm, pairs)

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        def likelihood(text: str) -> float:
            result = perplexity(self.llm, [text], window=self.max_length)
            return float(-result["loss"] * result["tokens"])

        return [likelihood(each.args[0]) if each.args[0].strip() else 0.0 for each in requests]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """A request that comes several times, for a vote, gets another seed each time."""
        prompts: list[tuple[list[int], dict[str, Any]]] = []
        for text, given in (request.args for request in requests):
            most = next(
                (given[k] for k in ("max_gen_toks", "max_new_tokens", "max_tokens") if k in given),
                MAX_TOKENS,
            )
            options = {name: given[name] for name in ("top_k", "top_p", "min_p") if name in given}
            if given.get("do_sample", given.get("temperature", 0) > 0):
                options |= {"temperature": given.get("temperature", 1.0)}
            options |= {"stop": given.get("until") or None, "seed": self._seed + len(prompts)}
            most = min(most, self.max_length // 2)
            prompts.append(
                (self._fitted(self.tok_encode(text), most), options | {"max_tokens": most})
            )
        return answers(self.llm, prompts)

    def _fitted(self, context: list[int], following: int) -> list[int]:
        room = max(self.max_length - following, 1)
        if len(context) > room and not self.cut:
            console.note(f"Some prompts lose their start, to fit in {self.max_length:,} tokens.")
        self.cut += len(context) > room
        return context[-room:] or [self.eot_token_id]


def _load(name: str, options: dict[str, Any]) -> LLM:
    """The harness's usual words work too."""
    if options.get("device") == "cuda:0":  # its default, with or without a GPU
        options["device"] = "auto"
    if dtype := options.pop("dtype", None):
        options["weights"] = {"float32": "f32", "bfloat16": "bf16"}.get(dtype, dtype)
    known = inspect.signature(load).parameters.keys() - {"model"}
    if unknown := options.keys() - known:
        raise MoekitError(f"Unknown argument {min(unknown)!r}. Use {', '.join(sorted(known))}.")
    return load(name, **options)
