"""Runs a torch function that treats each row alike on a CPU, as one native call.

These networks are so narrow that torch spends its time on dispatch and on memory, and `torch.compile` takes minutes and
mends neither. Here the function is traced once on one row (`tracing`, `rewrites`), down to single numbers (`graph`).
What is left after pruning becomes instructions (`many_rows`, `one_row`), which `kernels.c` runs within the cache.
"""
