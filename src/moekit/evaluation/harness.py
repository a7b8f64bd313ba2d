"""The lm-evaluation-harness backend. Importing this module registers it as `moekit`."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

# The harness registers its own backends only if its registry is empty, so they must come first.
import lm_eval.models  # noqa: F401
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model

from moekit import DEFAULT_MODEL
from moekit.errors import MoekitError
from moekit.evaluation.perplexity import get_prefix_token_id, perplexity
from moekit.evaluation.scoring import compute_log_likelihoods, generate_texts
from moekit.llm import LLM, load
from moekit.text.chat import PromptEnding

logger = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 256
"""The completion's limit if a task sets none, as in the harness's other backends."""

PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
SAMPLING_OPTIONS = ("top_k", "top_p", "min_p", *PENALTIES)
LENGTH_OPTIONS = ("max_gen_toks", "max_new_tokens", "max_tokens")
KNOWN_OPTIONS = {*SAMPLING_OPTIONS, *LENGTH_OPTIONS, "do_sample", "temperature", "until"}

EMPTY_ASSISTANT_MESSAGE = {"role": "assistant", "content": ""}


class RenderedChat(str):
    """A rendered conversation that keeps its messages, as the harness passes chats around as text.

    Tokenizing that text again would not give the ids that the server uses. SentencePiece would add
    spaces, and a special token's spelling in a message would become that token.
    """

    messages: list[dict[str, Any]]
    is_open: bool  # The model is to continue the last message.

    @classmethod
    def from_messages(
        cls, text: str, messages: list[dict[str, Any]], is_open: bool
    ) -> "RenderedChat":
        chat = cls(text)
        chat.messages = messages
        chat.is_open = is_open
        return chat

    def __add__(self, text: str) -> "RenderedChat":
        """Append text to the open message, or start an assistant message with it."""
        if not text:
            return self
        messages = self.messages if self.is_open else [*self.messages, EMPTY_ASSISTANT_MESSAGE]
        *earlier, last = messages
        longer = last | {"content": last["content"] + text}
        return self.from_messages(f"{self}{text}", [*earlier, longer], is_open=True)


@register_model("moekit")
class MoekitLM(TemplateLM):
    """A moekit model behind the harness's `LM` interface.

    `pretrained` is a loaded model, or a name that goes to `moekit.load` with `options`.
    """

    def __init__(
        self,
        pretrained: LLM | str = DEFAULT_MODEL,
        max_length: int | None = None,
        seed: int = 0,
        batch_size: object = None,  # The engine forms its own batches.
        max_batch_size: object = None,
        trust_remote_code: object = None,  # A checkpoint's code is never run.
        **options: Any,
    ) -> None:
        super().__init__()
        self.llm = pretrained if isinstance(pretrained, LLM) else _load(pretrained, options)
        self.num_truncated = 0  # The number of prompts that were truncated from the left.
        self.max_length = min(max_length or self.llm.max_model_len, self.llm.max_model_len)
        self._seed = seed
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
        messages = [dict(message) for message in chat_history]
        is_open = not add_generation_prompt
        ids = self.tok_encode(RenderedChat.from_messages("", messages, is_open))
        return RenderedChat.from_messages(self._tokenizer.decode(ids), messages, is_open)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Encode a pair. A chat's context gets the server's ids, whatever the continuation."""
        if not isinstance(context, RenderedChat):
            pair: tuple[list[int], list[int]] = super()._encode_pair(context, continuation)
            return pair
        context_ids = self.tok_encode(context)
        whole = self.tok_encode(context + continuation)
        ids = whole[len(context_ids) :]
        text = b"".join(map(self._tokenizer.token_bytes, ids)).decode(errors="replace")
        # A template may put a space before the continuation. If it trims the continuation, adds
        # reasoning, or ends in a token that merges with it, its ids are not what the model would
        # generate, so the continuation is encoded separately.
        if whole == context_ids + ids and text in (continuation, f" {continuation.lstrip(' ')}"):
            return context_ids, ids
        return context_ids, self._tokenizer.encode_continuation(continuation)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [
            (self._truncate(context, len(continuation) - 1), continuation)
            for _, context, continuation in requests
        ]
        return compute_log_likelihoods(self.llm, pairs)

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        def log_likelihood(text: str) -> float:
            if not text.strip():
                return 0.0
            result = perplexity(self.llm, [text], window=self.max_length)
            return float(-result["loss"] * result["tokens"])

        return [log_likelihood(request.args[0]) for request in requests]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Generate completions. Each request gets its own seed, so repeats for a vote differ."""
        prompts: list[tuple[Any, dict[str, Any]]] = []
        unused: set[str] = set()
        for index, request in enumerate(requests):
            text, kwargs = request.args
            unused |= kwargs.keys() - KNOWN_OPTIONS
            options = self._to_sampling_options(kwargs) | {"seed": self._seed + index}
            ids = self.tok_encode(text)
            truncated = self._truncate(ids, options["max_tokens"])
            if isinstance(text, RenderedChat) and truncated == ids:
                # Sent as messages, the chat is parsed as the server would parse it.
                prompts.append((text.messages, options | {"continue_final_message": text.is_open}))
            else:
                prompts.append((truncated, options))
        if unused:
            logger.warning(
                f"These generation options are not applied: {', '.join(sorted(unused))}."
            )
        return generate_texts(self.llm, prompts)

    def _to_sampling_options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Translate a task's `generation_kwargs` into moekit's sampling options."""
        options = {name: kwargs[name] for name in SAMPLING_OPTIONS if name in kwargs}
        if kwargs.get("do_sample", kwargs.get("temperature", 0) > 0):
            options["temperature"] = kwargs.get("temperature", 1.0)
        limits = (kwargs[name] for name in LENGTH_OPTIONS if name in kwargs)
        options["max_tokens"] = min(next(limits, DEFAULT_MAX_TOKENS), self.max_length // 2)
        options["stop"] = kwargs.get("until") or None
        return options

    def _truncate(self, context: list[int], num_reserved: int) -> list[int]:
        """Truncate from the left to leave room for `num_reserved` tokens. Never return no token."""
        room = max(self.max_length - num_reserved, 1)
        if len(context) > room:
            if not self.num_truncated:
                logger.warning(
                    f"Some prompts lose their start, to fit in {self.max_length:,} tokens."
                )
            self.num_truncated += 1
        return context[-room:] or [self.eot_token_id]


def _load(name: str, options: dict[str, Any]) -> LLM:
    """Call `moekit.load`, and accept the harness's usual `device` and `dtype` too."""
    if options.get("device") == "cuda:0":  # This is the harness's default, even without a GPU.
        options["device"] = "auto"
    if dtype := options.pop("dtype", None):
        options["weights"] = {"float32": "f32", "bfloat16": "bf16"}.get(dtype, dtype)
    known = inspect.signature(load).parameters.keys() - {"model"}
    if unknown := options.keys() - known:
        raise MoekitError(f"Unknown argument {min(unknown)!r}. Use {', '.join(sorted(known))}.")
    return load(name, **options)
