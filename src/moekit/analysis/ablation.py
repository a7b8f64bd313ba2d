"""DeepSeekMoE's ablations, with no retraining: what a text's loss is with other experts."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from moekit.data.columns import ColumnMap, ColumnNames
from moekit.data.reader import DatasetLike, DatasetReader
from moekit.engine.engine import Engine
from moekit.engine.inputs import InputProcessor
from moekit.errors import MoekitError
from moekit.evaluation.perplexity import perplexity
from moekit.llm import LLM
from moekit.model.moe import MoE
from moekit.model.transformer import parameter_specs
from moekit.utils import console

SIXTEENTHS = range(1, 5)
"""Figure 4 disables this many sixteenths of the routed experts."""


def ablate(
    llm: LLM,
    data: DatasetLike,
    *,
    window: int = 512,
    max_tokens: int | None = 8192,
    disabled: Sequence[int] | None = None,
    experts_per_token: Sequence[int] | None = None,
    columns: ColumnMap | None = None,
    ignore_columns: ColumnNames | None = None,
) -> dict[str, Any]:
    """Losses with each token's best experts disabled, with other numbers chosen, and with the
    shared experts swapped for as many routed ones. The scores stay the model's own."""
    c, data = llm.config, DatasetReader.from_data(data, columns, ignore_columns)
    if not c.num_moe_layers:
        raise MoekitError("This model has no experts. Give one that has.")
    if llm.engine.runner.memory_plan.args.world_size > 1:
        raise MoekitError("Ablations run on one rank. Load the model without parallelism.")
    spare = c.num_experts - c.top_k
    if disabled is None:
        disabled = sorted({min(max(round(c.num_experts * n / 16), 1), spare) for n in SIXTEENTHS})
    if (chosen := experts_per_token) is None:
        chosen = [
            *range(1, c.top_k),
            min(c.top_k + 1, c.num_experts),
            min(2 * c.top_k, c.num_experts),
        ]
    if not all(0 <= n <= spare for n in disabled) or not all(
        1 <= n <= c.num_experts for n in chosen
    ):
        raise MoekitError(f"Disable 0 to {spare} experts, and choose 1 to {c.num_experts}.")
    swapped = min(
        c.top_k + max(round(c.shared_intermediate_size / c.moe_intermediate_size), 1), c.num_experts
    )
    variants = {(0, c.top_k, True)} | {(n, c.top_k, True) for n in disabled}
    variants |= {(0, n, True) for n in chosen} | (
        {(0, swapped, False)} if c.shared_intermediate_size else set()
    )

    losses = {}
    with console.progress_bar("Ablating", len(variants)) as advance:
        for variant in sorted(variants):
            result = perplexity(
                build_ablated_llm(llm, window, *variant), data, window=window, max_tokens=max_tokens
            )
            losses[variant] = {name: result[name] for name in ("loss", "loss_interval")}
            advance(1)
    return llm.model_info | {
        "window": window,
        "tokens": result["tokens"],
        "experts": c.num_experts,
        "loss": losses[0, c.top_k, True]["loss"],
        "disabled": [{"count": n} | losses[n, c.top_k, True] for n in sorted({0, *disabled})],
        "chosen": [{"count": n} | losses[0, n, True] for n in sorted({c.top_k, *chosen})],
        "without_shared": {"count": swapped} | losses[0, swapped, False]
        if c.shared_intermediate_size
        else None,
    }


def build_ablated_llm(
    llm: LLM, window: int, passed_over: int, chosen: int, keeps_shared: bool
) -> LLM:
    """Other routers over the same weights, with a small cache of their own."""
    moe_layers = [module for module in llm.model.modules() if isinstance(module, MoE)]
    shared = [moe.experts for moe in moe_layers] + [
        attrgetter(name)(llm.model)
        for name, spec in parameter_specs(llm.config).items()
        if not spec.is_routed_expert
    ]
    model = copy.deepcopy(llm.model, {id(each): each for each in shared})
    for layer in model.modules():
        if isinstance(layer, MoE):
            layer.router.spec = layer.router.spec._replace(top_k=chosen, skip_top_k=passed_over)
            layer.shared = layer.shared if keeps_shared else None
    placement, context = llm.engine.runner.memory_plan, min(window, llm.max_model_len)
    small = replace(placement, args=replace(placement.args, context=context))
    prompts = InputProcessor(llm.config, context, llm.tokenizer, llm.eos_ids)
    return LLM(Engine.from_model(model, small), prompts, llm.default_sampling_params, model)
