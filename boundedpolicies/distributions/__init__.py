"""Probability distributions for bounded actions. This package imports only torch."""

from .base import BoundedDistribution, Statistic, in_float64
from .beta import Beta, TwoConcentrations
from .clipped import ClippedGaussian
from .configurable import check_integer_option
from .constants import ACTION_RESOLUTION, BOUNDARY_MARGIN
from .discretized import Discretized
from .gaussian import BoundedGaussian, LocationScale, Squashed
from .independent import register_deterministic_sample
from .mixture import TanhMixture
from .noise import GLOBAL_NOISE, GivenNoise, Noise, StackedNoise
from .rescaled import Rescaled
from .tanh import TanhGaussian
from .treatments import MisscoredClippedGaussian, NaiveClippedGaussian, NaiveTanhGaussian
from .truncated import TruncatedGaussian
from .wide_beta import WideBeta

__all__ = [
    "ACTION_RESOLUTION",
    "BOUNDARY_MARGIN",
    "GLOBAL_NOISE",
    "Beta",
    "BoundedDistribution",
    "BoundedGaussian",
    "ClippedGaussian",
    "Discretized",
    "GivenNoise",
    "LocationScale",
    "MisscoredClippedGaussian",
    "NaiveClippedGaussian",
    "NaiveTanhGaussian",
    "Noise",
    "Rescaled",
    "Squashed",
    "StackedNoise",
    "Statistic",
    "TanhGaussian",
    "TanhMixture",
    "TruncatedGaussian",
    "TwoConcentrations",
    "WideBeta",
    "check_integer_option",
    "in_float64",
]

register_deterministic_sample()
