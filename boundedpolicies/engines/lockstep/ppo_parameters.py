"""The state that `StackedPPO` shares with the implementations of `ActorCritic`."""

from typing import NamedTuple

from torch import Tensor

from .adam import StackedAdam
from .weights import StackedWeights


class PPOParameters(NamedTuple):
    """What every run trains, and how.

    Attributes:
        actor, critic: One network per run.
        use_tanh: Whether their activation is tanh. Otherwise it is ReLU.
        optimizer: It updates the actor, the critic and log σ, in that order.
        max_grad_norm: (n_runs,), the limit on the norm of those three gradients together.
        vf_coef, clip_range_vf: (n_runs,), as in SB3. The clip range is infinite where SB3's is
            None, and its schedule updates it in place.
    """

    actor: StackedWeights
    critic: StackedWeights
    use_tanh: bool
    optimizer: StackedAdam
    max_grad_norm: Tensor
    vf_coef: Tensor
    clip_range_vf: Tensor
