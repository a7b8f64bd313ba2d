import json
from typing import Any

import typer

from moekit import DEFAULT_MODEL
from moekit.cli import options as o
from moekit.utils.console import format_bytes


def info(
    model: o.Model = DEFAULT_MODEL,
    adapter: o.Adapter = None,
    weights: o.Weights = "auto",
    device: o.Device = "auto",
    context: o.ContextLength = None,
    memory: o.Memory = None,
    as_json: o.Json = False,
) -> None:
    """Show a model's shape and faults, where it would live and how fast. Downloads no weights."""
    from moekit.cli.model_info import describe_model

    facts = describe_model(model, weights, device, adapter, memory, context, speed=True)
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        for label, text in _lines(facts):
            print(f"{label:<12}{text}")
    if facts["faults"]:
        raise typer.Exit(1)


def _lines(f: dict[str, Any]) -> list[tuple[str, str]]:
    experts = "none"
    if f["experts"]:
        experts = f"{f['chosen']} of {f['experts']}, each {f['expert_width']:,} wide"
        experts += ", gates renormalised" * f["renormalise"]
        experts += f"; shared {f['shared_width']:,} wide" * bool(f["shared_width"])
    attention = f"{f['heads']} heads of {f['head_size']}, {f['kv_heads']} for keys and values"
    attention += f"; RoPE base {f['rope_theta']:,.0f}"
    attention += "".join(f"; window {window:,}" for window in set(f["windows"]) - {None})
    dense = f" ({len(f['dense_layers'])} dense)" * bool(f["dense_layers"])
    cache = f["cache_bytes_per_token"]
    lines = [
        ("Model", f"{f['model']} ({f['family']})"),
        ("Parameters", f"{f['total_parameters']:,} total, {f['active_parameters']:,} active"),
        ("Layers", f"{f['layers']}{dense}, {f['width']:,} wide"),
        ("Experts", experts),
        ("Attention", attention),
        ("Vocabulary", f"{f['vocab_size']:,}" + ", head tied to the embedding" * f["tied"]),
        ("Context", f"{f['context']:,} tokens"),
        ("Weights", ", ".join(f"{name} {format_bytes(n)}" for name, n in f["weight_bytes"].items())),
        ("Cache", f"{format_bytes(cache)} a token, {format_bytes(cache * f['context'])} if the context fills"),
        ("Memory", f"{format_bytes(f['available_memory'])} available on {f['device']}: {f['weights']} "
         + ("fits" if f["fits"] else "does not fit")),
    ]  # fmt: skip
    for index, (part, count, where) in enumerate(map(dict.values, f["places"])):
        lines.append(("Placement" * (not index), f"{where}: {format_bytes(count)} of {part}"))
    if speeds := f["expected_tokens_per_second"]:
        rates = ", ".join(f"{float(f'{rate:.2g}'):,g} in {name}" for name, rate in speeds.items())
        lines.append(
            ("Speed", f"about {rates}, in tokens a second (estimated; see `moekit bench`)")
        )
    lines += [("Note", note) for note in f["notes"]]
    return lines + [("Fault", fault) for fault in f["faults"]]
