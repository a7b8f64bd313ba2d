"""Decides about the fields of a request that moekit does not implement.

One that would change the answer in the server that it comes from is refused. Any other is ignored,
since clients send many that are only for billing, routing or tracing.
"""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from moekit.server.errors import ApiError

MAX_UNKNOWN_FIELDS = 100


def _fields(names: str, *neutral: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), neutral)


OFF: tuple[Any, ...] = (False, "", [], {})
UNSUPPORTED = {
    # OpenAI's
    **_fields("suffix functions", *OFF),
    **_fields("audio moderation web_search_options"),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    # vLLM's
    **_fields("allowed_token_ids prompt_logprobs prompt_embeds watermarking"),
    **_fields("bad_words chat_template include_stop_str_in_output use_beam_search", *OFF),
    **_fields("logits_processors logprob_token_ids repetition_detection vllm_xargs", *OFF),
    **_fields("return_token_ids return_tokens_as_token_ids return_prompt_text", *OFF),
    **_fields("structural_tag guided_whitespace_pattern kv_transfer_params", *OFF),
    **_fields("truncate_prompt_tokens"),
    **_fields("thinking_token_budget", -1),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    # llama.cpp's
    **_fields(
        "dry_multiplier dynatemp_range mirostat mirostat_mode xtc_probability n_indent n_probs", 0
    ),
    **_fields("typical_p typ_p tfs_z", 1),
    **_fields("top_n_sigma t_max_predict_ms", -1, 0),
    **_fields("adaptive_target", -1),
    **_fields("reasoning_budget reasoning_budget_tokens thinking_budget_tokens", -1),
    **_fields("grammar_lazy grammar_triggers generation_prompt thinking_forced_open", *OFF),
    **_fields("lora post_sampling_probs response_fields return_tokens", *OFF),
    **_fields("samplers"),
    "min_keep": (0, 1),
    "parse_tool_calls": (True,),
    "reasoning_format": ("auto", "deepseek"),
    # transformers' and SGLang's
    **_fields("bad_words_ids no_repeat_ngram_size lora_path stop_regex no_stop_trim", *OFF),
    **_fields("separate_reasoning", True),
    "num_beams": (1,),
}
"""Each is refused unless it is null, or has one of these values, which change nothing."""

OTHER_NAMES = {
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
"""What other APIs, and moekit's own Python API, call the fields that the server has."""

MEANT = {other: ours for ours, others in OTHER_NAMES.items() for other in others.split()}

WRAPPERS = ("extra_body", "options")
"""These hold fields that belong at the top level."""

FOR_BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
)
"""OpenAI's clients send these as a matter of course."""


def check_unknown_fields(unknown: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """Refuses those that matter, and returns the names of the others that are worth a note."""
    if len(unknown) > MAX_UNKNOWN_FIELDS:
        raise ApiError(
            400, f"The body has over {MAX_UNKNOWN_FIELDS} unknown fields. Leave them out."
        )
    ours = {_plain(name): name for name in known}
    ours |= {_plain(other): meant for other, meant in MEANT.items()}
    unsupported = {_plain(name): name for name in UNSUPPORTED}
    ignored = []
    for name, value in unknown.items():
        if value in (None, "", [], {}) and name not in UNSUPPORTED:
            continue
        name, plain = name[:50], _plain(name[:50])
        if name in WRAPPERS:
            raise ApiError(400, f"{name} is not read. Move its fields to the top level.", name)
        if near := get_close_matches(plain, unsupported, 1, cutoff=0.9):
            if value not in (None, *UNSUPPORTED[unsupported[near[0]]]):
                raise ApiError(400, f"{name} is not supported. Leave it out.", name)
        elif near := get_close_matches(plain, ours, 1, cutoff=0.83):
            raise ApiError(400, f"Unknown field {name}. Did you mean {ours[near[0]]}?", name)
        elif name not in FOR_BOOKKEEPING:
            ignored.append(name)
    return ignored


def _plain(name: str) -> str:
    """So that `maxTokens` and `max-tokens` are both seen to mean `max_tokens`."""
    return re.sub(r"[\W_]", "", name.lower())
