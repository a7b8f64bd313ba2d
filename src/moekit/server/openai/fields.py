"""The policy for request fields that moekit does not implement.

A field that would change the output in the server that defines it is refused. Any other is
ignored, since clients send many that are only for billing, routing or tracing.
"""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from moekit.server.errors import ApiError

MAX_UNKNOWN_FIELDS = 100


def _fields(names: str, *neutral_values: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), neutral_values)


EMPTY_VALUES: tuple[Any, ...] = (False, "", [], {})
UNSUPPORTED = {
    # OpenAI
    **_fields("suffix functions", *EMPTY_VALUES),
    **_fields("audio moderation web_search_options"),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    # vLLM
    **_fields("allowed_token_ids prompt_logprobs prompt_embeds watermarking"),
    **_fields("bad_words chat_template include_stop_str_in_output use_beam_search", *EMPTY_VALUES),
    **_fields("logits_processors logprob_token_ids repetition_detection vllm_xargs", *EMPTY_VALUES),
    **_fields("return_token_ids return_tokens_as_token_ids return_prompt_text", *EMPTY_VALUES),
    **_fields("structural_tag guided_whitespace_pattern kv_transfer_params", *EMPTY_VALUES),
    **_fields("truncate_prompt_tokens"),
    **_fields("thinking_token_budget", -1),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    # llama.cpp
    **_fields(
        "dry_multiplier dynatemp_range mirostat mirostat_mode xtc_probability n_indent n_probs", 0
    ),
    **_fields("typical_p typ_p tfs_z", 1),
    **_fields("top_n_sigma t_max_predict_ms", -1, 0),
    **_fields("adaptive_target", -1),
    **_fields("reasoning_budget reasoning_budget_tokens thinking_budget_tokens", -1),
    **_fields(
        "grammar_lazy grammar_triggers generation_prompt thinking_forced_open", *EMPTY_VALUES
    ),
    **_fields("lora post_sampling_probs response_fields return_tokens", *EMPTY_VALUES),
    **_fields("samplers"),
    "min_keep": (0, 1),
    "parse_tool_calls": (True,),
    "reasoning_format": ("auto", "deepseek"),
    # transformers and SGLang
    **_fields(
        "bad_words_ids no_repeat_ngram_size lora_path stop_regex no_stop_trim", *EMPTY_VALUES
    ),
    **_fields("separate_reasoning", True),
    "num_beams": (1,),
}
"""These fields are refused, unless they are null or have a listed value, which has no effect."""

ALIASES = {
    "max_tokens": "max_new_tokens max_output_tokens n_predict num_predict max_length",
    "min_tokens": "min_new_tokens min_length",
    "n": "n_cmpl num_return_sequences",
    "seed": "random_seed",
    "stop": "stop_sequences stop_sequence stop_strings",
    "repetition_penalty": "repeat_penalty",
    "response_format": "format",
    "grammar": "ebnf grammar_string",
    "chat_template_kwargs": "template_options",
    "reasoning_effort": "reasoning",
    "messages": "system system_prompt instructions",
}
"""The names that other APIs, and moekit's own Python API, use for the server's fields."""

WRAPPER_FIELDS = ("extra_body", "options")
"""Clients send these by mistake, with fields inside that belong at the top level."""

BOOKKEEPING_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
)
"""OpenAI's clients send these routinely, so they are ignored without a log message."""


def check_unknown_fields(unknown: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """Refuse unsupported and misspelt fields, and return the ignored ones that should be logged."""
    if len(unknown) > MAX_UNKNOWN_FIELDS:
        message = f"The body has over {MAX_UNKNOWN_FIELDS} unknown fields. Leave them out."
        raise ApiError(400, message)
    suggestions = {_normalize(name): name for name in known}
    for name, aliases in ALIASES.items():
        suggestions |= {_normalize(alias): name for alias in aliases.split()}
    neutral_values = {_normalize(name): values for name, values in UNSUPPORTED.items()}
    ignored = []
    for full_name, value in unknown.items():
        if value in (None, "", [], {}) and full_name not in UNSUPPORTED:
            continue
        name = full_name[:50]
        normalized = _normalize(name)
        if name in WRAPPER_FIELDS:
            raise ApiError(400, f"{name} is not read. Move its fields to the top level.", name)
        if matches := get_close_matches(normalized, neutral_values, 1, cutoff=0.9):
            if value not in (None, *neutral_values[matches[0]]):
                raise ApiError(400, f"{name} is not supported. Leave it out.", name)
        elif matches := get_close_matches(normalized, suggestions, 1, cutoff=0.83):
            message = f"Unknown field {name}. Did you mean {suggestions[matches[0]]}?"
            raise ApiError(400, message, name)
        elif name not in BOOKKEEPING_FIELDS:
            ignored.append(name)
    return ignored


def _normalize(name: str) -> str:
    """Drop case and punctuation, so that `maxTokens` and `max-tokens` both match `max_tokens`."""
    return re.sub(r"[\W_]", "", name.lower())
