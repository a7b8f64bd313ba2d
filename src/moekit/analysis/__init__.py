"""Analysis of MoE models: routing reports, expert ablations and expert pruning."""

from moekit.analysis.ablation import ablate
from moekit.analysis.report import Report, routing

__all__ = ["Report", "ablate", "routing"]
