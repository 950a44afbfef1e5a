"""How each op becomes launches: which kernels, over how many blocks. `lowering.py` has the table of these."""
