"""The numbers in `docs/arithmetic.md` that the CPU's kernels and the GPU's share."""

# ln 2 in two parts, the first with so few bits that its product with an exponent is exact.
LOG2_E, LN2_HIGH, LN2_LOW = 1.4426950408889634, 0.693359375, -2.1219444005469057e-4
EXP_FLOOR, EXP_CEILING = -80.0, 88.0
SMALLEST_PEAK = 1e-30
