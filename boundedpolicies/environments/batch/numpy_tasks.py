"""The dynamics of Pendulum and Drift on arrays.

A NumPy scalar's `x ** 2` calls the C library's `pow`, and an array's multiplies. They round
differently in about one case of 1,300, so squares here use `float_power`, which calls `pow`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .vectorized import Dynamics, DynamicsStep


class PendulumDynamics(Dynamics):
    """Gymnasium's Pendulum-v1. Angles are in radians, and 0 is upright."""

    def __init__(self, env: Any, env_count: int) -> None:
        self._env = env
        self._gravity_gain = 3 * env.g / (2 * env.l)
        self._torque_gain = 3.0 / (env.m * env.l**2)
        self._angles = np.zeros(env_count)
        self._velocities = np.zeros(env_count)

    def copy_state(self, index: int) -> None:
        self._angles[index], self._velocities[index] = self._env.state

    def step(self, actions: NDArray[Any], indices: Sequence[int]) -> DynamicsStep:
        env = self._env
        torques = _clip_magnitude(actions[:, 0], env.max_torque)
        wrapped_angles = (self._angles + np.pi) % (2 * np.pi) - np.pi
        # No array function calls the single-precision `powf` on every CPU.
        squared_torques = np.array([torque**2 for torque in torques])
        costs = np.float_power(wrapped_angles, 2.0) + 0.1 * np.float_power(self._velocities, 2.0)
        costs += 0.001 * squared_torques

        accelerations = self._gravity_gain * np.sin(self._angles) + self._torque_gain * torques
        self._velocities = _clip_magnitude(self._velocities + accelerations * env.dt, env.max_speed)
        self._angles += self._velocities * env.dt

        observations = np.empty((len(actions), 3), np.float32)
        observations[:, 0] = np.cos(self._angles)
        observations[:, 1] = np.sin(self._angles)
        observations[:, 2] = self._velocities
        return DynamicsStep(observations, -costs, np.zeros(len(actions), bool), {})


class DriftDynamics(Dynamics):
    """The task `boundedpolicies.tasks.Drift`."""

    def __init__(self, env: Any, env_count: int) -> None:
        self._env = env
        self._positions = np.zeros(env_count)

    def copy_state(self, index: int) -> None:
        self._positions[index] = self._env._position

    def step(self, actions: NDArray[Any], indices: Sequence[int]) -> DynamicsStep:
        net_forces = _clip_magnitude(actions[:, 0].astype(np.float64), 1.0) - self._env.optimum
        rewards = -(np.float_power(self._positions, 2.0) + np.float_power(net_forces, 2.0))
        self._positions = _clip_magnitude(0.8 * self._positions + 0.3 * net_forces, 1.0)
        observations = self._positions.astype(np.float32)[:, None]
        return DynamicsStep(observations, rewards, np.zeros(len(actions), bool), {})


def _clip_magnitude(values: NDArray[Any], limit: float) -> NDArray[Any]:
    clipped_values: NDArray[Any] = np.minimum(np.maximum(values, -limit), limit)
    return clipped_values
