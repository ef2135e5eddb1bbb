"""From a network's features to a distribution over an action box. It imports only torch."""

from .action_head import ActionHead
from .box import ActionBox
from .options import STOCK_SPREAD, Head, StockHead
from .output_layer import OutputLayer
from .stock import StockActionHead

__all__ = [
    "STOCK_SPREAD",
    "ActionBox",
    "ActionHead",
    "Head",
    "OutputLayer",
    "StockActionHead",
    "StockHead",
]
