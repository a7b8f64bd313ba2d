"""DeepSeekMoE's expert ablations: the loss on a text under altered routing, without retraining."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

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
"""The paper's Figure 4 disables this many sixteenths of the routed experts."""


class Ablation(NamedTuple):
    """One change to the routing of every MoE layer."""

    skip_top_k: int  # Each token's best experts are disabled, up to this number.
    top_k: int
    keeps_shared_experts: bool = True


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
    """Return the loss on `data` under three kinds of ablation.

    These are: each token's best experts disabled (`disabled`), other values of top-k
    (`experts_per_token`), and the shared experts swapped for as many routed ones. The router's
    scores are not recomputed.
    """
    config = llm.config
    num_experts = config.num_experts
    top_k = config.top_k
    data = DatasetReader.from_data(data, columns, ignore_columns)
    if not config.num_moe_layers:
        raise MoekitError("This model has no experts. Give an MoE model.")
    if llm.engine.runner.memory_plan.args.world_size > 1:
        raise MoekitError("Ablations run on one rank. Load the model without parallelism.")

    max_disabled = num_experts - top_k
    if disabled is None:
        disabled = [min(max(round(num_experts * n / 16), 1), max_disabled) for n in SIXTEENTHS]
    top_ks = experts_per_token
    if top_ks is None:
        top_ks = [*range(1, top_k), min(top_k + 1, num_experts), min(2 * top_k, num_experts)]
    if not (
        all(0 <= n <= max_disabled for n in disabled) and all(1 <= k <= num_experts for k in top_ks)
    ):
        raise MoekitError(
            f"The number of disabled experts must be 0 to {max_disabled}, "
            f"and the experts per token 1 to {num_experts}."
        )

    disabled_runs = [Ablation(n, top_k) for n in sorted({0, *disabled})]
    top_k_runs = [Ablation(0, k) for k in sorted({top_k, *top_ks})]
    ablations = {*disabled_runs, *top_k_runs}
    swap = None
    if config.shared_intermediate_size:
        num_shared = max(round(config.shared_intermediate_size / config.moe_intermediate_size), 1)
        swap = Ablation(0, min(top_k + num_shared, num_experts), keeps_shared_experts=False)
        ablations.add(swap)

    losses = {}
    with console.progress_bar("Ablating", len(ablations)) as advance:
        for ablation in sorted(ablations):
            # No name holds the ablated model, so it can be freed before the next is built.
            result = perplexity(
                build_ablated_llm(llm, window, ablation), data, window=window, max_tokens=max_tokens
            )
            losses[ablation] = {name: result[name] for name in ("loss", "loss_interval")}
            advance(1)
    return llm.model_info | {
        "window": window,
        "tokens": result["tokens"],
        "experts": num_experts,
        "loss": losses[Ablation(0, top_k)]["loss"],
        "disabled": [{"count": run.skip_top_k} | losses[run] for run in disabled_runs],
        "chosen": [{"count": run.top_k} | losses[run] for run in top_k_runs],
        "without_shared": {"count": swap.top_k} | losses[swap] if swap else None,
    }


def build_ablated_llm(llm: LLM, window: int, ablation: Ablation) -> LLM:
    """Return a model with altered routing that shares `llm`'s weights but not its KV cache."""
    reused = [module.experts for module in llm.model.modules() if isinstance(module, MoE)]
    reused += [
        attrgetter(name)(llm.model)
        for name, spec in parameter_specs(llm.config).items()
        if not spec.is_routed_expert
    ]
    # `deepcopy` does not copy what is in its memo already.
    model = copy.deepcopy(llm.model, {id(weights): weights for weights in reused})
    for module in model.modules():
        if isinstance(module, MoE):
            router = module.router
            router.spec = router.spec._replace(top_k=ablation.top_k, skip_top_k=ablation.skip_top_k)
            if not ablation.keeps_shared_experts:
                module.shared = None
    max_model_len = min(window, llm.max_model_len)
    plan = llm.engine.runner.memory_plan
    plan = replace(plan, args=replace(plan.args, context=max_model_len))
    input_processor = InputProcessor(llm.config, max_model_len, llm.tokenizer, llm.eos_ids)
    return LLM(Engine.from_model(model, plan), input_processor, llm.default_sampling_params, model)
