# RL Zoo settings for SAC with a Beta policy.
Pendulum-v1:
  policy: boundedpolicies.sb3.BoundedSACPolicy
  policy_kwargs:
    distribution: beta
    spread: 0.25
  n_timesteps: 20000
  learning_rate: 0.001
