"""Prints Markdown tables a row at a time, so that results appear as they are measured."""


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n### {title}\n")
    row(*cells)
    print("|---" * len(cells) + "|")
