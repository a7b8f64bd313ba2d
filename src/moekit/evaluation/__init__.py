"""How good a model is. Each function takes what `moekit.load` returns, and gives plain data."""

from moekit.evaluation.bias import bbq, bold
from moekit.evaluation.mt_bench import mt_bench
from moekit.evaluation.passkey import passkey
from moekit.evaluation.perplexity import perplexity
from moekit.evaluation.tasks import tasks

__all__ = ["bbq", "bold", "mt_bench", "passkey", "perplexity", "tasks"]
