"""One stream with and without speculation, and with and without a schema, as Markdown."""

import argparse
import inspect
import shlex
import time
from pathlib import Path
from statistics import median

from tables import header, row

import moekit

CODE = (
    inspect.getsource(shlex.split) + inspect.getsource(shlex.join) + inspect.getsource(shlex.quote)
)
LICENCE = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
PASSAGE = LICENCE[LICENCE.index("2. Grant of Copyright") :][:1400]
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
        "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
        "required": list(FIELDS),
        "additionalProperties": False,
    },
}


def rate(llm: moekit.LLM, prompt: str, **options: object) -> tuple[float, list[int]]:
    """After the prompt, which is in the cache by the second run."""
    start = time.perf_counter()
    done = llm.chat([{"role": "user", "content": prompt}], **{"max_tokens": 256} | options)
    return len(done.token_ids) / (time.perf_counter() - start), done.token_ids


def compare(llm: moekit.LLM, name: str, prompt: str, base: dict, other: dict, rounds: int) -> bool:
    """Prints a row, and returns whether the answers were the same."""
    rate(llm, prompt, **other | {"max_tokens": 1})
    runs = [[rate(llm, prompt, seed=seed, **o) for o in (base, other)] for seed in range(rounds)]
    rates = [median(run[side][0] for run in runs) for side in (0, 1)]
    row(name, *(f"{r:.1f}" for r in rates), f"{median(b[0] / a[0] for a, b in runs):.2f}×")
    return all(a[1] == b[1] for a, b in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    llm = moekit.load()
    header("Speculation, tokens a second", "Task", "Off", "On", "Ratio")
    for name, prompt in TASKS.items():
        if not compare(llm, name, prompt, {"speculate": False}, {}, args.rounds):
            print("The answers differed.")
    header("A schema, tokens a second", "Task", "Free", "Held", "Ratio")
    plain = {"speculate": False}
    compare(llm, "Five records", PEOPLE, plain, plain | {"json_schema": SCHEMA}, args.rounds)


if __name__ == "__main__":
    main()
