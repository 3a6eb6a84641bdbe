"""The CPU kernel: Numba code on explicit SIMD vectors. One compilation serves every architecture.

`simd` and `matmul` supply the primitives, `layout` defines a net's memory layout, and `passes`, `losses` and
`optimizers` implement training. `entry` has the only functions that Python calls.
"""
