"""Laws of affine functions of normal draws: dense, as random effects, or as a filtered series."""
