"""Many simulations of a `MujocoEnv`'s model. Each is a row of state, and they share an `MjData`."""

from collections.abc import Sequence
from typing import Any, Protocol

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError
from numpy.typing import NDArray

_STATE = mujoco.mjtState.mjSTATE_INTEGRATION


class Physics(Protocol):
    """Does what `MujocoEnv.do_simulation` does, for each of `env_count` simulations."""

    def __init__(self, env: Any, env_count: int) -> None: ...

    def bind(self, name: str) -> NDArray[np.float64]:
        """Return an `MjData` field as an array (env_count, ...), which each step updates."""

    def copy_state(self, index: int) -> None:
        """Give the simulation `index` the state of `env.data`."""

    def step(self, actions: NDArray[Any], indices: Sequence[int]) -> dict[int, Exception]:
        """Advance `indices` by `frame_skip` substeps, and return the errors by their index."""


class BatchPhysics(Physics):
    """Steps all simulations in one call of `mujoco.batch`, on the calling thread.

    It does not compute `cfrc_ext`, and `copy_state` does not update derived fields such as `xpos`.
    """

    def __init__(self, env: Any, env_count: int) -> None:
        self._env = env
        self._batch = Batch(env.model, env_count, nthread=1)
        self._controls = self._batch.bind("ctrl")

    def bind(self, name: str) -> NDArray[np.float64]:
        field: NDArray[np.float64] = self._batch.bind(name)
        return field

    def copy_state(self, index: int) -> None:
        mujoco.mj_getState(self._env.model, self._env.data, self._batch.state[index], _STATE)

    def step(self, actions: NDArray[Any], indices: Sequence[int]) -> dict[int, Exception]:
        self._controls[:] = actions
        try:
            self._batch.step(
                None if len(indices) == len(actions) else indices, self._env.frame_skip
            )
        except SimulationError as error:
            return {
                index: mujoco.FatalError(self._batch.error(index)).with_traceback(
                    error.__traceback__
                )
                for index in error.ids.tolist()
            }
        return {}


class ContactForcePhysics(Physics):
    """Steps the simulations in turn on `env.data`, with contact forces.

    `cfrc_ext` needs `mj_rnePostConstraint` after the last substep, which `mujoco.batch` lacks.
    """

    def __init__(self, env: Any, env_count: int) -> None:
        self._env = env
        self._states = np.zeros((env_count, mujoco.mj_stateSize(env.model, _STATE)))
        self._fields: list[tuple[NDArray[np.float64], NDArray[np.float64]]] = []

    def bind(self, name: str) -> NDArray[np.float64]:
        source = getattr(self._env.data, name)
        field = np.zeros((len(self._states), *source.shape))
        self._fields.append((field, source))
        return field

    def copy_state(self, index: int) -> None:
        mujoco.mj_getState(self._env.model, self._env.data, self._states[index], _STATE)
        for field, source in self._fields:
            field[index] = source

    def step(self, actions: NDArray[Any], indices: Sequence[int]) -> dict[int, Exception]:
        env = self._env
        errors = {}
        for index in indices:
            mujoco.mj_setState(env.model, env.data, self._states[index], _STATE)
            try:
                env._step_mujoco_simulation(actions[index], env.frame_skip)
            except mujoco.FatalError as error:
                errors[index] = error
                mujoco.mj_resetData(env.model, env.data)  # The error left its stack allocated.
            self.copy_state(index)
        return errors
