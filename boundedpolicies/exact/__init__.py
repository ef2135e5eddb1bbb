"""Boundary bias computed exactly, by quadrature and dynamic programming, with no training."""

from .bias import BiasMap, bias_map
from .planning import SoftPlanner, best_values, compute_candidates
from .report import write_map

__all__ = ["BiasMap", "SoftPlanner", "best_values", "bias_map", "compute_candidates", "write_map"]
