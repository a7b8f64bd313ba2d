"""Evaluation: perplexity, passkey retrieval, benchmarks, bias and MT-Bench.

Each function takes the model that `moekit.load` returns, and returns data that JSON can hold.
"""

from moekit.evaluation.bias import bbq, bold
from moekit.evaluation.mt_bench import mt_bench
from moekit.evaluation.passkey import passkey
from moekit.evaluation.perplexity import perplexity
from moekit.evaluation.tasks import tasks

__all__ = ["bbq", "bold", "mt_bench", "passkey", "perplexity", "tasks"]
