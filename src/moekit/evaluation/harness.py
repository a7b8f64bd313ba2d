"""moekit as a model of lm-evaluation-harness. Importing this registers it as `moekit`."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  (it registers its own only if the registry is empty)
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from moekit import DEFAULT_MODEL
from moekit.errors import MoekitError
from moekit.evaluation.perplexity import get_prefix_token_id, perplexity
from moekit.evaluation.scoring import compute_log_likelihoods, generate_texts
from moekit.llm import LLM, load
from moekit.text.chat import PromptEnding

logger = logging.getLogger(__name__)

MAX_TOKENS = 256
"""Of an answer whose task sets no limit, as in the harness's other back ends."""

PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
SAMPLING_OPTIONS = ("top_k", "top_p", "min_p", *PENALTIES)
LENGTH_OPTIONS = ("max_gen_toks", "max_new_tokens", "max_tokens")
KNOWN_OPTIONS = {*SAMPLING_OPTIONS, *LENGTH_OPTIONS, "do_sample", "temperature", "until"}

NO_ANSWER = {"role": "assistant", "content": ""}


class RenderedChat(str):
    """The harness passes a rendered conversation around as text, and this keeps its messages.

    Tokenizing that text again would not give the served ids: SentencePiece would add spaces, and
    a message that spells a special token would become one.
    """

    messages: list[dict[str, Any]]
    is_open: bool  # the last message is to be continued, not answered

    @classmethod
    def of(cls, text: str, messages: list[dict[str, Any]], is_open: bool) -> "RenderedChat":
        chat = cls(text)
        chat.messages, chat.is_open = messages, is_open
        return chat

    def __add__(self, text: str) -> "RenderedChat":
        """Text that is added goes on with the assistant's answer."""
        if not text:
            return self
        *earlier, last = self.messages if self.is_open else [*self.messages, NO_ANSWER]
        longer = last | {"content": last["content"] + text}
        return self.of(f"{self}{text}", [*earlier, longer], is_open=True)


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
        self.num_truncated = 0  # prompts that have lost their start
        self.max_length, self._seed = (
            min(max_length or self.llm.max_model_len, self.llm.max_model_len),
            seed,
        )
        self._tokenizer = self.llm.input_processor.require_tokenizer()

    @property
    def eot_token_id(self) -> int:
        return get_prefix_token_id(self.llm)

    @property
    def tokenizer_name(self) -> str:
        return str(self.llm.model_info["model"]).replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if isinstance(string, RenderedChat):
            ending = PromptEnding.OPEN_MESSAGE if string.is_open else PromptEnding.GENERATION_PROMPT
            return self.llm.input_processor.encode_chat(string.messages, ending=ending)
        if add_special_tokens is False:
            return self._tokenizer.encode_with_special_tokens(string)
        return self._tokenizer.encode_prompt(string)

    def chat_template(self, chat_template: bool | str = False) -> str:
        if isinstance(chat_template, str) and chat_template != "default":
            raise MoekitError(
                f"Chats use the model's default template. Leave out the name {chat_template!r}."
            )
        return ""

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        messages, is_open = [dict(message) for message in chat_history], not add_generation_prompt
        ids = self.tok_encode(RenderedChat.of("", messages, is_open))
        return RenderedChat.of(self._tokenizer.decode(ids), messages, is_open)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """A chat's context is the served prompt, whatever the continuation begins with."""
        if not isinstance(context, RenderedChat):
            pair: tuple[list[int], list[int]] = super()._encode_pair(context, continuation)
            return pair
        prompt, whole = self.tok_encode(context), self.tok_encode(context + continuation)
        answer = whole[len(prompt) :]
        written = b"".join(map(self._tokenizer.token_bytes, answer)).decode(errors="replace")
        # A template may put a space before an answer. One that trims it, or adds thoughts, or
        # whose last token merges with it, does not show how the model would go on.
        if whole == prompt + answer and written in (continuation, f" {continuation.lstrip(' ')}"):
            return prompt, answer
        return prompt, self._tokenizer.encode_continuation(continuation)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [
            (self._fitted(context, len(ending) - 1), ending) for _, context, ending in requests
        ]
        return compute_log_likelihoods(self.llm, pairs)

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        def likelihood(text: str) -> float:
            result = perplexity(self.llm, [text], window=self.max_length)
            return float(-result["loss"] * result["tokens"])

        return [likelihood(each.args[0]) if each.args[0].strip() else 0.0 for each in requests]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """A request that comes several times, for a vote, gets another seed each time."""
        prompts: list[tuple[Any, dict[str, Any]]] = []
        for text, given in (request.args for request in requests):
            most = next((given[name] for name in LENGTH_OPTIONS if name in given), MAX_TOKENS)
            options = {name: given[name] for name in SAMPLING_OPTIONS if name in given}
            if given.get("do_sample", given.get("temperature", 0) > 0):
                options |= {"temperature": given.get("temperature", 1.0)}
            options |= {"stop": given.get("until") or None, "seed": self._seed + len(prompts)}
            most = min(most, self.max_length // 2)
            options["max_tokens"], ids = most, self.tok_encode(text)
            fitted = self._fitted(ids, most)
            if isinstance(text, RenderedChat) and fitted == ids:  # so it is answered as a chat
                prompts.append((text.messages, options | {"continue_final_message": text.is_open}))
            else:
                prompts.append((fitted, options))
        if unused := {name for request in requests for name in request.args[1]} - KNOWN_OPTIONS:
            logger.info(f"These generation options are not applied: {', '.join(sorted(unused))}.")
        return generate_texts(self.llm, prompts)

    def _fitted(self, context: list[int], following: int) -> list[int]:
        room = max(self.max_length - following, 1)
        if len(context) > room and not self.num_truncated:
            logger.info(f"Some prompts lose their start, to fit in {self.max_length:,} tokens.")
        self.num_truncated += len(context) > room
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
