"""Runs a torch function that treats each row alike on a CPU, as one native call.

These networks are so narrow that torch spends its time on dispatch and on memory. `benchmarks/accelerators.py` measures
how far ONNX Runtime and `torch.compile` mend that. Here the function is traced once on one row (`tracing`, `rewrites`),
down to single numbers (`graph`). What is left after pruning becomes instructions (`many_rows`, `one_row`), which
`kernels.c` runs within the cache. They are used only once they have given eager torch's results (`check`).
"""
