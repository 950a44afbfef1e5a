"""The daemon, which owns the weights. It knows bytes, sizes and heat, and no model maths."""
