"""Every choice that decides the GPU's speed and none of its results.

None of these has been measured on a card. They follow from the sizes of registers, shared memory and PCIe.
"""

# Products. A block of threads computes a tile of so many rows by so many tokens.
PRODUCT_THREADS = 256
VECTOR_ROWS = 16  # matrix-vector products, which take one token at a time
VECTOR_K_BLOCK = 64  # groups of columns between two barriers
VECTOR_MAX_TOKENS = 16  # a larger batch gets matrix-matrix products
MATRIX_ROWS = 128  # 16 for each warp
MATRIX_TOKENS = 64
MATRIX_K_BLOCK = 4

# Kernels that give a block to each token.
ROW_THREADS = 256
LOADS_IN_FLIGHT = 16  # how far a loop over a sum is unrolled, so that its loads overlap

# Attention computes its splits in parallel for batches this small, while their results fit in so many bytes.
SPLIT_KV_MAX_TOKENS = 16
SPLIT_KV_BYTES = 512 << 20
INDEX_SCORE_BYTES = 64 << 20  # the indexer scores as many tokens at once as this holds

# Recurrent state stays in RAM. A card reads and writes all of it over PCIe, which pays only for a long chunk.
RECURRENT_MIN_TOKENS = 128

# From this many tokens on, experts that are not in VRAM are copied there, and not computed by the CPU.
STREAM_MIN_TOKENS = 256
# Shares of the VRAM that dense weights and KV state leave, which a prompt may borrow from the experts.
PREFILL_SCRATCH_SHARE = 1 / 4
STREAM_BUFFER_SHARE = 1 / 8
