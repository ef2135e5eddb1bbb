"""Tasks whose factory returns a Gymnasium `VectorEnv`, an EnvPool or an SB3 `VecEnv`.

A `VectorFactory` creates `Simulator`s, which hide the autoreset mode. `VectorEpisodes` steps them
in training and `VectorEvaluationBatch` in evaluation. For everything else, a `SubEnvView` presents
one as a single environment.
"""
