"""The numbers in `docs/arithmetic.md` that the CPU's kernels and the GPU's share."""

# ln 2 in two parts, the first with so few bits that its product with an exponent is exact.
LOG2_E = 1.4426950408889634
LN2_HIGH = 0.693359375
LN2_LOW = -2.1219444005469057e-4
EXP_FLOOR = -80.0
EXP_CEILING = 88.0
NO_SCORE = -3e38  # below any score of attention
SMALLEST_AMAX = 1e-30
SMALLEST_SCORE = 1e-6  # whose square root `GateByScore` takes
CLIP_EPS = 1e-6  # added to the length that `ClipHeads` divides by
