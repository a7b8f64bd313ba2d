"""Time one request with and without n-gram speculative decoding, and a JSON schema."""

import argparse
import inspect
import shlex
import time
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tables import header, row

import moekit

CODE = "".join(map(inspect.getsource, (shlex.split, shlex.join, shlex.quote)))
LICENSE = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
PASSAGE = LICENSE[LICENSE.index("2. Grant of Copyright") :][:1400]
NOTES = (
    "The river rises in the northern hills and runs south for ninety miles. Barges once carried "
    "coal and timber along it, but the railway took that trade in the last century. Today it "
    "supplys water to three towns, and its lower reaches are a reserve for herons and otters. "
    "The old mill at the second bridge has been restored, and grinds flour on Sundays. Anglers "
    "need a permit, wich the post office sells. In a wet spring the towpath floods, and walkers "
    "should take the ridge road insted."
)
TASKS = {
    "Edit code": f"Rename `s` to `text` here. Reply with all the code.\n\n```python\n{CODE}```",
    "Fix spelling": f"Correct the spelling in this text. Reply with the text only.\n\n{NOTES}",
    "Quote": f"Repeat this passage word for word.\n\n{PASSAGE}",
    "Story": "Write a short story about a lighthouse keeper.",
    "Explanation": "Explain how vaccines work.",
}
PEOPLE = "List five scientists as JSON, each with name, year of birth, field and a short biography."
FIELDS = {"name": "string", "born": "integer", "field": "string", "biography": "string"}
SCHEMA = {
    "type": "array",
    "minItems": 5,
    "items": {
        "type": "object",
        "properties": {name: {"type": json_type} for name, json_type in FIELDS.items()},
        "required": list(FIELDS),
        "additionalProperties": False,
    },
}


class Run(NamedTuple):
    tokens_per_second: float
    token_ids: list[int]


def run_chat(llm: moekit.LLM, prompt: str, **options: Any) -> Run:
    start = time.perf_counter()
    done = llm.chat([{"role": "user", "content": prompt}], **{"max_tokens": 256} | options)
    return Run(len(done.token_ids) / (time.perf_counter() - start), done.token_ids)


def compare(
    llm: moekit.LLM, name: str, prompt: str, off: dict[str, Any], on: dict[str, Any], rounds: int
) -> bool:
    """Print a row that compares two sets of options. Return whether their outputs were the same."""
    run_chat(llm, prompt, **on | {"max_tokens": 1})  # This puts the prompt in the prefix cache.
    pairs = [
        (run_chat(llm, prompt, seed=seed, **off), run_chat(llm, prompt, seed=seed, **on))
        for seed in range(rounds)
    ]
    off_rate = median(base.tokens_per_second for base, _ in pairs)
    on_rate = median(other.tokens_per_second for _, other in pairs)
    ratio = median(other.tokens_per_second / base.tokens_per_second for base, other in pairs)
    row(name, f"{off_rate:.1f}", f"{on_rate:.1f}", f"{ratio:.2f}×")
    return all(base.token_ids == other.token_ids for base, other in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    llm = moekit.load()
    header("Speculative decoding, tokens a second", "Task", "Off", "On", "Ratio")
    for name, prompt in TASKS.items():
        if not compare(llm, name, prompt, {"speculate": False}, {}, args.rounds):
            print("The outputs differed.")
    header("A JSON schema, tokens a second", "Task", "Off", "On", "Ratio")
    plain = {"speculate": False}
    compare(llm, "Five records", PEOPLE, plain, plain | {"json_schema": SCHEMA}, args.rounds)


if __name__ == "__main__":
    main()
