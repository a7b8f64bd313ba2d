"""The `moekit` command line.

Each command imports its dependencies when it runs, so that `--help` does not wait for torch.
"""

import io
import os
import signal
import sys
from typing import Annotated

import typer

from moekit import __version__
from moekit.cli import evaluate
from moekit.cli.bench import bench
from moekit.cli.cache import cache
from moekit.cli.chat import chat
from moekit.cli.convert import convert
from moekit.cli.generate import generate
from moekit.cli.info import info
from moekit.cli.repeated_options import StrictCommand
from moekit.cli.routing import routing
from moekit.cli.serve import serve
from moekit.cli.training import dpo, sft, train
from moekit.errors import MoekitError

app = typer.Typer(
    help="Run, serve, tune and analyse sparse mixture-of-experts language models.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, chat, serve, train, sft, dpo, convert, routing, info, bench, cache):
    app.command(cls=StrictCommand)(command)
app.add_typer(evaluate.app, name="eval")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in `sys.argv`, and report a user's error as one line on stderr."""
    # moekit does not use NumPy's BLAS, whose threads would spin while NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="moekit", standalone_mode=False))
    except typer.TyperException as error:
        _fail(f"{error.format_message().rstrip('.')}. See --help.", error.exit_code)
    except (MoekitError, OSError) as error:
        _fail(str(error), 1)
    finally:
        # Shutdown waits for the engine's current step. Let a second Ctrl-C end that wait.
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _fail(message: str, status: int) -> None:
    print(f"error: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(status)
