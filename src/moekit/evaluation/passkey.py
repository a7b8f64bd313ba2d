"""Passkey retrieval from a long context, after Mohtashami and Jaggi (arXiv 2305.16300)."""

import re
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from moekit.errors import MoekitError
from moekit.evaluation.scoring import generate_texts
from moekit.llm import LLM

INSTRUCTION = (
    "One important fact is hidden in the long text below. Remember it: you will be asked.\n"
)
FILLER = "The road is long. The hill is steep. The wind is cold. We walk on. Then we walk back. "
KEY = "\nThe pass key is {0}. Remember it. {0} is the pass key.\n"
QUESTION = "\nWhat is the pass key? The pass key is"
MAX_TOKENS = 10
DEFAULT_LENGTHS = (1024, 2048, 4096, 8192, 16384, 32768)


def passkey(
    llm: LLM,
    *,
    lengths: Sequence[int] | None = None,
    positions: int = 5,
    trials: int = 3,
    seed: int = 0,
) -> dict[str, Any]:
    """Return how often the model retrieves a number from filler, for each length and depth.

    The key is placed at `positions` evenly spaced depths, from the filler's start to its end.
    """
    tokenizer = llm.input_processor.require_tokenizer()
    default_lengths = [n for n in DEFAULT_LENGTHS if n <= llm.max_model_len] or [llm.max_model_len]
    lengths = sorted(set(lengths or default_lengths))
    if lengths[-1] > llm.max_model_len or positions < 1 or trials < 1:
        raise MoekitError(
            f"Give lengths of up to {llm.max_model_len:,}, and at least one position and one trial."
        )
    tokens_per_filler = len(tokenizer.encode(FILLER * 2)) - len(tokenizer.encode(FILLER))

    def build_prompt(length: int, depth: float, key: int) -> list[int]:
        num_fixed_tokens = len(tokenizer.encode_prompt(INSTRUCTION + KEY.format(key) + QUESTION))
        # Each end of the filler may take one more token where it meets the other text.
        if (room := length - MAX_TOKENS - num_fixed_tokens - 2) < 0:
            raise MoekitError(f"A length of {length} is too short. Give {length - room} or more.")
        num_fillers = room // tokens_per_filler
        num_before = round(num_fillers * depth)
        body = FILLER * num_before + KEY.format(key) + FILLER * (num_fillers - num_before)
        return tokenizer.encode_prompt(INSTRUCTION + body + QUESTION)

    depths = np.linspace(0, 1, positions).tolist() if positions > 1 else [0.5]
    keys = np.random.default_rng(seed).integers(1, 50001, (len(lengths), positions, trials))
    # The deepest keys run first, which puts the filler into the prefix cache for all the others.
    cells = sorted(product(*map(range, keys.shape)), reverse=True)
    prompts = [
        build_prompt(lengths[row], depths[column], keys[row, column, trial])
        for row, column, trial in cells
    ]
    options = {"max_tokens": MAX_TOKENS}
    texts = generate_texts(llm, [(ids, options) for ids in prompts], max_concurrency=1)
    is_correct = np.zeros(keys.shape, bool)
    for cell, text in zip(cells, texts, strict=True):
        is_correct[cell] = re.findall(r"\d+", text)[:1] == [str(keys[cell])]
    return llm.model_info | {
        "accuracy": float(is_correct.mean()),
        "lengths": lengths,
        "depths": depths,
        "trials": trials,
        "grid": is_correct.mean(2).tolist(),
    }
