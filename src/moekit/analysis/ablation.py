"""DeepSeekMoE's ablations, with no retraining: what a text's loss is with other experts."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from moekit import console
from moekit.checkpoint.tensors import parameter_shapes
from moekit.engine.engine import Engine
from moekit.errors import MoekitError
from moekit.evaluation.perplexity import perplexity
from moekit.llm import LLM
from moekit.model.moe import MoE
from moekit.prompts import Prompts
from moekit.text.columns import ColumnMap, Names
from moekit.text.records import Data, DatasetReader

SIXTEENTHS = range(1, 5)
"""Figure 4 disables this many sixteenths of the routed experts."""


def ablate(
    llm: LLM,
    data: Data,
    *,
    window: int = 512,
    max_tokens: int | None = 8192,
    disabled: Sequence[int] | None = None,
    experts_per_token: Sequence[int] | None = None,
    columns: ColumnMap | None = None,
    ignore_columns: Names | None = None,
) -> dict[str, Any]:
    """Losses with each token's best experts disabled, with other numbers chosen, and with the
    shared experts swapped for as many routed ones. The scores stay the model's own."""
    c, data = llm.config, DatasetReader.of(data, columns, ignore_columns)
    if not c.sparse_layers:
        raise MoekitError("This model has no experts. Give one that has.")
    if llm.engine.runner.placement.wishes.ranks > 1:
        raise MoekitError("Ablations run on one rank. Load the model without parallelism.")
    spare = c.experts - c.chosen
    if disabled is None:
        disabled = sorted({min(max(round(c.experts * n / 16), 1), spare) for n in SIXTEENTHS})
    if (chosen := experts_per_token) is None:
        chosen = [*range(1, c.chosen), min(c.chosen + 1, c.experts), min(2 * c.chosen, c.experts)]
    if not all(0 <= n <= spare for n in disabled) or not all(1 <= n <= c.experts for n in chosen):
        raise MoekitError(f"Disable 0 to {spare} experts, and choose 1 to {c.experts}.")
    swapped = min(c.chosen + max(round(c.shared_width / c.expert_width), 1), c.experts)
    variants = {(0, c.chosen, True)} | {(n, c.chosen, True) for n in disabled}
    variants |= {(0, n, True) for n in chosen} | (
        {(0, swapped, False)} if c.shared_width else set()
    )

    losses = {}
    with console.progress("Ablating", len(variants)) as advance:
        for variant in sorted(variants):
            result = perplexity(
                altered(llm, window, *variant), data, window=window, max_tokens=max_tokens
            )
            losses[variant] = {name: result[name] for name in ("loss", "loss_interval")}
            advance(1)
    return llm.identity | {
        "window": window,
        "tokens": result["tokens"],
        "experts": c.experts,
        "loss": losses[0, c.chosen, True]["loss"],
        "disabled": [{"count": n} | losses[n, c.chosen, True] for n in sorted({0, *disabled})],
        "chosen": [{"count": n} | losses[0, n, True] for n in sorted({c.chosen, *chosen})],
        "without_shared": {"count": swapped} | losses[0, swapped, False]
        if c.shared_width
        else None,
    }


def altered(llm: LLM, window: int, passed_over: int, chosen: int, keeps_shared: bool) -> LLM:
    """Other routers over the same weights, with a small cache of their own."""
    names = {re.sub(r"(?<=\.experts)\..*", "", name) for name in parameter_shapes(llm.config)}
    weights = (attrgetter(name)(llm.model) for name in names)
    model = copy.deepcopy(llm.model, {id(weight): weight for weight in weights})
    for layer in model.modules():
        if isinstance(layer, MoE):
            layer.router.passed_over, layer.router.chosen = passed_over, chosen
            layer.shared = layer.shared if keeps_shared else None
    placement, context = llm.engine.runner.placement, min(window, llm.context)
    small = replace(placement, wishes=replace(placement.wishes, context=context))
    prompts = Prompts(llm.config, context, llm.tokenizer, llm.eos_ids)
    return LLM(Engine.around(model, small), prompts, llm.defaults, model)
