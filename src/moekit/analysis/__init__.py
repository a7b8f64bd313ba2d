"""What the routers do with a text, and what the model loses without some of its experts."""

from moekit.analysis.ablation import ablate
from moekit.analysis.report import Report, routing

__all__ = ["Report", "ablate", "routing"]
