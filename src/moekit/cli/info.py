"""`moekit info`: prints what `model_info.describe_model` finds."""

from typing import Any

import typer

from moekit.cli.formatting import print_fields, print_json
from moekit.cli.model_options import PARALLEL_OPTIONS, ModelOptions
from moekit.cli.options import JsonFlag, option_group
from moekit.utils.console import format_bytes


@option_group("model_options", ModelOptions, exclude=("threads", *PARALLEL_OPTIONS))
def info(model_options: ModelOptions, as_json: JsonFlag = False) -> None:
    """Show a model's architecture, memory use and expected speed.

    No weights are downloaded. The exit status is 1 if a fault would stop the model from loading.
    """
    from moekit.cli.model_info import describe_model

    facts = describe_model(
        model_options.model,
        weights=model_options.weights,
        device=model_options.device,
        adapter=model_options.adapter,
        memory=model_options.memory,
        context=model_options.context,
        estimate_speed=True,
    )
    if as_json:
        print_json(facts, indent=2)
    else:
        print_fields(
            [*_format_architecture(facts), *_format_memory(facts), *_format_outlook(facts)]
        )
    if facts["faults"]:
        raise typer.Exit(1)


def _format_architecture(facts: dict[str, Any]) -> list[tuple[str, str]]:
    parameters = f"{facts['total_parameters']:,} total, {facts['active_parameters']:,} active"
    dense = f" ({len(facts['dense_layers'])} dense)" if facts["dense_layers"] else ""

    experts = "none"
    if facts["experts"]:
        experts = f"{facts['chosen']} of {facts['experts']}, each {facts['expert_width']:,} wide"
        if facts["renormalise"]:
            experts += ", gates renormalised"
        if facts["shared_width"]:
            experts += f"; shared {facts['shared_width']:,} wide"

    keys_and_values = f"{facts['kv_heads']} for keys and values"
    if mla := facts.get("mla"):
        keys_and_values = f"latent attention (MLA) of rank {mla['kv_lora_rank']}"
    attention = (
        f"{facts['heads']} heads of {facts['head_size']}, {keys_and_values}; "
        f"RoPE base {facts['rope_theta']:,.0f}"
    )
    for window in set(facts["windows"]) - {None}:
        attention += f"; window {window:,}"

    tied = ", head tied to the embedding" if facts["tied"] else ""
    return [
        ("Model", f"{facts['model']} ({facts['family']})"),
        ("Parameters", parameters),
        ("Layers", f"{facts['layers']}{dense}, {facts['width']:,} wide"),
        ("Experts", experts),
        ("Attention", attention),
        ("Vocabulary", f"{facts['vocab_size']:,}{tied}"),
        ("Context", f"{facts['context']:,} tokens"),
    ]


def _format_memory(facts: dict[str, Any]) -> list[tuple[str, str]]:
    sizes = (f"{name} {format_bytes(size)}" for name, size in facts["weight_bytes"].items())
    per_token = facts["cache_bytes_per_token"]
    per_context = per_token * facts["context"]
    available = f"{format_bytes(facts['available_memory'])} available on {facts['device']}"
    verdict = "fits" if facts["fits"] else "does not fit"
    fields = [
        ("Weights", ", ".join(sizes)),
        (
            "KV cache",
            f"{format_bytes(per_token)} a token, {format_bytes(per_context)} if the context fills",
        ),
        ("Memory", f"{available}: {facts['weights']} {verdict}"),
    ]
    for index, place in enumerate(facts["places"]):
        label = "Placement" if index == 0 else ""
        fields.append(
            (label, f"{place['where']}: {format_bytes(place['bytes'])} of {place['part']}")
        )
    return fields


def _format_outlook(facts: dict[str, Any]) -> list[tuple[str, str]]:
    """Format the expected speed, the notes and the faults."""
    fields = []
    if speeds := facts["expected_tokens_per_second"]:
        rates = ", ".join(f"{_round_estimate(rate):,g} in {name}" for name, rate in speeds.items())
        fields.append(
            ("Speed", f"about {rates}, in tokens a second (estimated; see `moekit bench`)")
        )
    fields += [("Note", note) for note in facts["notes"]]
    fields += [("Fault", fault) for fault in facts["faults"]]
    return fields


def _round_estimate(value: float) -> float:
    """Round to two significant figures."""
    return float(f"{value:.2g}")
