"""Densities, samplers, CDFs and inverses, written out where TFP's are wrong or lose a gradient.

Each replaces TFP's formula whole, so nothing is corrected twice if TFP mends its own. A rule may
return None for arguments that TFP handles well. The tables below are the place to start, and
`tails` is the one for probabilities of intervals.
"""

from gemsbok.ppl._tfp.corrections import bijectors, families, samplers, wrappers

# By class name: the log-density of a distribution at a value inside its support.
DENSITIES = families.DENSITIES | wrappers.DENSITIES
# By class name: draws of a distribution, given their shape and a key.
SAMPLERS = samplers.SAMPLERS
# By class name: the inverse of a bijector at a value.
INVERSES = bijectors.INVERSES
