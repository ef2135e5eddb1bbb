"""The float32 arithmetic of lockstep on a CPU, compiled by Numba for the host's instruction set.

`mlp` has the passes through a network, over the products in `matmul`, whose inner loops are in
`tiles`. Importing any of them imports Numba, which only a process that trains needs.
"""
