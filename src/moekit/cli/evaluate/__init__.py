"""`moekit eval`: the group of commands that measure a model's quality."""

import typer

from moekit.cli.evaluate.ablations import ablations
from moekit.cli.evaluate.bias import bbq, bold
from moekit.cli.evaluate.mt_bench import mt_bench
from moekit.cli.evaluate.passkey import passkey
from moekit.cli.evaluate.perplexity import perplexity
from moekit.cli.evaluate.tasks import lm_eval, tasks
from moekit.cli.repeated_options import StrictCommand

app = typer.Typer(help="Evaluate a model's quality: perplexity, benchmarks, bias and more.")
for command in (perplexity, passkey, tasks, bbq, bold, mt_bench, ablations):
    app.command(cls=StrictCommand)(command)

# Every argument of `lm-eval`, including --help, goes to the harness's own parser.
_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command(context_settings=_PASS_THROUGH, add_help_option=False)(lm_eval)
