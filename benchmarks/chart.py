"""Draw the README's chart from the first table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ENGINES = {"moekit": (2, "#0072b2"), "ik_llama.cpp": (5, "#8c8c8c"), "llama.cpp": (4, "#c4c4c4")}
"""Each engine's column in the table, and its colour in the chart."""


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    table = re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE)[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if "`q8`" in line]
    figure, panels = plt.subplots(
        1, len(rows), figsize=(11, 1.9), sharey=True, layout="constrained"
    )
    for panel, cells in zip(panels, rows, strict=True):
        rates = [float(re.findall(r"[\d.]+", cells[column])[0]) for column, _ in ENGINES.values()]
        bars = panel.barh(list(ENGINES), rates, color=[colour for _, colour in ENGINES.values()])
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set(xlim=(0, 1.3 * max(rates)), xticks=[], ylim=(2.5, -0.5))
        panel.set_title(cells[0].capitalize(), fontsize=10, loc="left")
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    figure.suptitle(
        "Tokens a second: Granite 3.1 1B-A400M in 8 bits, on two Zen 5 cores", x=0.01, ha="left"
    )
    figure.savefig(DOCS / "images" / "speed.png", dpi=150)


if __name__ == "__main__":
    main()
