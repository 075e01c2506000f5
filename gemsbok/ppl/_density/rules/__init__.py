"""The table of density rules. Each file has some laws, and beside each the rule that finds it.

The first rule that fits wins, so those for one kind of node come before the general ones.
docs/adding-a-rule.md shows how to add one.
"""

from collections.abc import Sequence

from gemsbok.ppl._density.derive import Rule
from gemsbok.ppl._density.rules import (
    binning,
    chain_rule,
    change_of_variables,
    distribution,
    elementwise_chains,
    extremes,
    folds,
    gaussian,
    gumbel_and_shuffles,
    integrated,
    kalman,
    mixtures,
    piecewise,
    rearranged,
    switches,
)
from gemsbok.ppl._density.rules.compounds import conjugates, sums, thinning

RULES: Sequence[Rule] = (
    chain_rule.IN_TURN,
    distribution.ONE_DRAW,
    distribution.NO_DRAW,
    # By the node that makes the output.
    rearranged.JOINED,
    rearranged.PICKED,
    rearranged.REARRANGED,
    extremes.EXTREME,
    piecewise.PIECEWISE,
    mixtures.CHOSEN,
    gumbel_and_shuffles.GUMBEL_MAX,
    folds.FOLDED,
    switches.SWITCHED,
    switches.SWITCHED_SUM,
    sums.CLOSED_SUM,
    binning.COMPARED,
    binning.SEARCHED,
    binning.ROUNDED,
    # For any subgraph.
    elementwise_chains.ELEMENTWISE,
    kalman.KALMAN,
    change_of_variables.INVERTED,
    gaussian.NORMAL_SUM,
    sums.FINITE_SUM_FOLDED,
    thinning.THINNED,
    mixtures.SUMMED_OUT_LATER,
    mixtures.SUMMED_OUT,
    conjugates.CONJUGATE,
    chain_rule.FUNCTION_OF_PART_SEEN,
    integrated.INTEGRATED,
)
