"""Default tolerances of the distributions' interface."""

#: Boundary mass is the probability within this fraction of the action range of either bound.
BOUNDARY_MARGIN = 0.005
#: The bin width on [−1, 1] that the entropy assigns to an atom.
ACTION_RESOLUTION = 0.01
