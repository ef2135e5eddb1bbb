"""Engines train a `Run` and return its `Outcome`, through stock SB3 or in lockstep."""

from .lockstep import LockstepEngine
from .protocols import Engine, Supervisor
from .run import Failure, Outcome, Run, Setup
from .stock import StockEngine

#: In order of preference.
ENGINES: dict[str, Engine] = {engine.name: engine for engine in (LockstepEngine(), StockEngine())}

__all__ = ["ENGINES", "Engine", "Failure", "Outcome", "Run", "Setup", "Supervisor"]
