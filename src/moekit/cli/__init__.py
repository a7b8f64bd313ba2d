"""The `moekit` command. Each module imports what it needs only when it runs."""

import os
import sys

import typer

from moekit import console
from moekit.cli.bench import bench
from moekit.cli.cache import cache
from moekit.cli.chat import chat
from moekit.cli.generate import generate
from moekit.cli.info import info
from moekit.errors import MoekitError

app = typer.Typer(
    help="Run sparse mixture-of-experts language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, info, bench, cache):
    app.command()(command)


def main() -> None:
    # Nothing here uses BLAS from NumPy, whose threads would spin as it is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app(prog_name="moekit")
    except MoekitError as error:
        console.note(f"error: {' '.join(str(error).split())}")
        sys.exit(1)
