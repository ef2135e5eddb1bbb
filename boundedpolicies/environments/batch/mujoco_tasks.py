"""The observations, rewards and termination of Gymnasium's MuJoCo v5 tasks, on arrays.

Each expression has Gymnasium's order of operations and dtypes, so that it rounds in the same way.
The first axis of every array is the simulation.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .mujoco_physics import BatchPhysics, ContactForcePhysics, Physics
from .vectorized import Dynamics, DynamicsStep

type Array = NDArray[Any]

_MAX_OBSERVED_MAGNITUDE = 10.0


class _MujocoDynamics(Dynamics, ABC):
    """A task's physics. `env` has its constants, and `qpos` and `qvel` follow the simulations."""

    physics_class: ClassVar[type[Physics]] = BatchPhysics

    def __init__(self, env: Any, env_count: int) -> None:
        self.env = env
        self.physics = self.physics_class(env, env_count)
        self.qpos = self.physics.bind("qpos")
        self.qvel = self.physics.bind("qvel")

    def copy_state(self, index: int) -> None:
        self.physics.copy_state(index)

    def step(self, actions: Array, indices: Sequence[int]) -> DynamicsStep:
        errors = self.physics.step(actions, indices)
        rewards, terminated = self.compute_outcome(actions)
        return DynamicsStep(self.compute_observations(), rewards, terminated, errors)

    @abstractmethod
    def compute_observations(self) -> Array:
        """Return a new array (env_count, observation_size)."""

    @abstractmethod
    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        """Return the last step's rewards, and whether it terminated. Both are (env_count,)."""

    def create_false_flags(self) -> Array:
        return np.zeros(len(self.qpos), bool)


class _LocomotionDynamics(_MujocoDynamics):
    """A task that rewards its velocity along x, and whose observations may omit its position."""

    horizontal_dimension_count: ClassVar[int] = 1

    def step(self, actions: Array, indices: Sequence[int]) -> DynamicsStep:
        self._previous_x = self.compute_x()
        return super().step(actions, indices)

    def compute_x(self) -> Array:
        """Return a new array (env_count,)."""
        return self.qpos[:, 0].copy()

    def compute_forward_rewards(self) -> Array:
        velocities = (self.compute_x() - self._previous_x) / self.env.dt
        rewards: Array = self.env._forward_reward_weight * velocities
        return rewards

    def compute_healthy_outcome(self, is_healthy: Array, costs: Array) -> tuple[Array, Array]:
        env = self.env
        rewards = self.compute_forward_rewards() + is_healthy * env._healthy_reward - costs
        return rewards, ~is_healthy if env._terminate_when_unhealthy else self.create_false_flags()

    def get_observed_positions(self) -> Array:
        if self.env._exclude_current_positions_from_observation:
            return self.qpos[:, self.horizontal_dimension_count :]
        return self.qpos


class HalfCheetahDynamics(_LocomotionDynamics):
    def compute_observations(self) -> Array:
        return _join(self.get_observed_positions(), self.qvel)

    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        costs = self.env._ctrl_cost_weight * _sum_squares(actions)
        return self.compute_forward_rewards() - costs, self.create_false_flags()


class SwimmerDynamics(HalfCheetahDynamics):
    horizontal_dimension_count = 2


class Walker2dDynamics(_LocomotionDynamics):
    def compute_observations(self) -> Array:
        return _join(self.get_observed_positions(), _clip_observed(self.qvel))

    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        costs = self.env._ctrl_cost_weight * _sum_squares(actions)
        return self.compute_healthy_outcome(self.compute_health(), costs)

    def compute_health(self) -> Array:
        has_healthy_height = _is_between(self.qpos[:, 1], self.env._healthy_z_range)
        return has_healthy_height & _is_between(self.qpos[:, 2], self.env._healthy_angle_range)


class HopperDynamics(Walker2dDynamics):
    def compute_health(self) -> Array:
        is_in_range = _is_between(_join(self.qpos[:, 2:], self.qvel), self.env._healthy_state_range)
        is_healthy: Array = super().compute_health() & is_in_range.all(axis=1)
        return is_healthy


class AntDynamics(_LocomotionDynamics):
    physics_class = ContactForcePhysics
    horizontal_dimension_count = 2

    def __init__(self, env: Any, env_count: int) -> None:
        super().__init__(env, env_count)
        self._main_body_x = self.physics.bind("xpos")[:, env.model.body(env._main_body).id, 0]
        self._cfrc_ext = self.physics.bind("cfrc_ext")

    def compute_x(self) -> Array:
        return self._main_body_x.copy()

    def compute_observations(self) -> Array:
        parts = [self.get_observed_positions(), self.qvel]
        if self.env._include_cfrc_ext_in_observation:
            parts.append(_flatten(self._clip_contact_forces()[:, 1:]))
        return _join(*parts)

    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        env = self.env
        min_height, max_height = env._healthy_z_range
        is_healthy = np.isfinite(_join(self.qpos, self.qvel)).all(axis=1)
        is_healthy &= (min_height <= self.qpos[:, 2]) & (self.qpos[:, 2] <= max_height)
        control_costs = env._ctrl_cost_weight * _sum_squares(actions)
        contact_costs = env._contact_cost_weight * _sum_squares(self._clip_contact_forces())
        return self.compute_healthy_outcome(is_healthy, control_costs + contact_costs)

    def _clip_contact_forces(self) -> Array:
        min_force, max_force = self.env._contact_force_range
        return self._cfrc_ext.clip(min_force, max_force)


class HumanoidDynamics(_LocomotionDynamics):
    physics_class = ContactForcePhysics
    horizontal_dimension_count = 2

    def __init__(self, env: Any, env_count: int) -> None:
        super().__init__(env, env_count)
        self.ctrl = self.physics.bind("ctrl")
        self.cfrc_ext = self.physics.bind("cfrc_ext")
        self._xipos = self.physics.bind("xipos")
        # Observations omit the world body, and the free joint's six degrees of freedom.
        first_indices = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}
        self._observed_fields = [
            self.physics.bind(name)[:, first_index:]
            for name, first_index in first_indices.items()
            if getattr(env, f"_include_{name}_in_observation") is True
        ]

    def compute_x(self) -> Array:
        masses = self.env.model.body_mass
        mass_centers: Array = np.einsum("b,nbj->nj", masses, self._xipos) / masses.sum()
        return mass_centers[:, 0]

    def compute_observations(self) -> Array:
        fields = map(_flatten, self._observed_fields)
        return _join(self.get_observed_positions(), self.qvel, *fields)

    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        env = self.env
        control_costs = env._ctrl_cost_weight * _sum_squares(self.ctrl)
        contact_costs = env._contact_cost_weight * _sum_squares(self.cfrc_ext)
        costs = control_costs + contact_costs.clip(*env._contact_cost_range)
        is_healthy = _is_between(self.qpos[:, 2], env._healthy_z_range)
        return self.compute_healthy_outcome(is_healthy, costs)


class HumanoidStandupDynamics(HumanoidDynamics):
    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        env = self.env
        # Gymnasium stores `uph_cost_weight`, and does not apply it.
        height_rewards = self.qpos[:, 2] / env.model.opt.timestep
        control_costs = env._ctrl_cost_weight * _sum_squares(self.ctrl)
        impact_costs = env._impact_cost_weight * _sum_squares(self.cfrc_ext)
        rewards = height_rewards - control_costs - impact_costs.clip(*env._impact_cost_range) + 1
        return rewards, self.create_false_flags()


class InvertedPendulumDynamics(_MujocoDynamics):
    def compute_observations(self) -> Array:
        return _join(self.qpos, self.qvel)

    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        # Gymnasium also terminates on an observation that is not finite, which is a fault here.
        terminated = np.abs(self.qpos[:, 1]) > 0.2
        return np.where(terminated, 0.0, 1.0), terminated


class InvertedDoublePendulumDynamics(_MujocoDynamics):
    def __init__(self, env: Any, env_count: int) -> None:
        super().__init__(env, env_count)
        self._tip_positions = self.physics.bind("site_xpos")[:, 0]
        self._cart_forces = self.physics.bind("qfrc_constraint")[:, :1]

    def compute_observations(self) -> Array:
        angles = self.qpos[:, 1:]
        return _join(
            self.qpos[:, :1],
            np.sin(angles),
            np.cos(angles),
            _clip_observed(self.qvel),
            _clip_observed(self._cart_forces),
        )

    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        # `float_power` rounds as a scalar's `**` does.
        heights = self._tip_positions[:, 2]
        distance_costs = 0.01 * np.float_power(self._tip_positions[:, 0], 2.0)
        distance_costs += np.float_power(heights - 2, 2.0)
        squared_velocities = np.float_power(self.qvel[:, 1:3], 2.0)
        velocity_costs = 1e-3 * squared_velocities[:, 0] + 5e-3 * squared_velocities[:, 1]
        terminated = heights <= 1
        return self.env._healthy_reward * ~terminated - distance_costs - velocity_costs, terminated


class ReacherDynamics(_MujocoDynamics):
    def __init__(self, env: Any, env_count: int) -> None:
        super().__init__(env, env_count)
        positions = self.physics.bind("xpos")
        self._fingertips = positions[:, env.model.body("fingertip").id]
        self._targets = positions[:, env.model.body("target").id]

    def compute_observations(self) -> Array:
        angles = self.qpos[:, :2]
        offsets = self._fingertips - self._targets
        return _join(
            np.cos(angles), np.sin(angles), self.qpos[:, 2:], self.qvel[:, :2], offsets[:, :2]
        )

    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        env = self.env
        rewards = -_compute_distances(self._fingertips, self._targets) * env._reward_dist_weight
        rewards -= _sum_squares(actions) * env._reward_control_weight
        return rewards, self.create_false_flags()


class PusherDynamics(_MujocoDynamics):
    def __init__(self, env: Any, env_count: int) -> None:
        super().__init__(env, env_count)
        positions = self.physics.bind("xpos")
        self._tips = positions[:, env.model.body("tips_arm").id]
        self._objects = positions[:, env.model.body("object").id]
        self._goals = positions[:, env.model.body("goal").id]

    def compute_observations(self) -> Array:
        return _join(self.qpos[:, :7], self.qvel[:, :7], self._tips, self._objects, self._goals)

    def compute_outcome(self, actions: Array) -> tuple[Array, Array]:
        env = self.env
        rewards = -_compute_distances(self._objects, self._goals) * env._reward_dist_weight
        rewards -= _sum_squares(actions) * env._reward_control_weight
        rewards -= _compute_distances(self._objects, self._tips) * env._reward_near_weight
        return rewards, self.create_false_flags()


def _join(*parts: Array) -> Array:
    return np.concatenate(parts, axis=1)


def _flatten(values: Array) -> Array:
    return values.reshape(len(values), -1)


def _sum_squares(values: Array) -> Array:
    sums: Array = np.add.reduce(np.square(_flatten(values)), axis=1)
    return sums


def _clip_observed(values: Array) -> Array:
    return values.clip(-_MAX_OBSERVED_MAGNITUDE, _MAX_OBSERVED_MAGNITUDE)


def _is_between(values: Array, bounds: Any) -> Array:
    low, high = bounds
    is_between: Array = (low < values) & (values < high)
    return is_between


def _compute_distances(first_points: Array, second_points: Array) -> Array:
    """Use a dot product, as `np.linalg.norm` does for one vector and not along an axis."""
    offsets = first_points - second_points
    distances: Array = np.sqrt(np.vecdot(offsets, offsets))
    return distances
