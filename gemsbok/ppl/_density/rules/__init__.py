"""The table of density rules. Each file has some laws, and beside each the rule that finds it.

The first rule that fits wins, so those for one kind of node come before the general ones.
docs/adding-a-rule.md shows how to add one.
"""

from collections.abc import Sequence

from gemsbok.ppl._density.derive import Rule
from gemsbok.ppl._density.rules import (
    chain_rule,
    change_of_variables,
    distribution,
    elementwise_chains,
    integrated,
    mixtures,
    rearranged,
)
from gemsbok.ppl._density.rules.compounds import conjugates, sums, thinning
from gemsbok.ppl._density.rules.gaussian_sums import gaussian, kalman
from gemsbok.ppl._density.rules.many_to_one import binning, folds, piecewise, remainders, switches
from gemsbok.ppl._density.rules.orders import (
    extremes,
    first_event,
    gumbel_and_shuffles,
    labels,
    selection,
    sorted_draws,
)

RULES: Sequence[Rule] = (
    chain_rule.IN_TURN,
    distribution.ONE_DRAW,
    distribution.NO_DRAW,
    # By the node that makes the output.
    rearranged.JOINED,
    sorted_draws.SOME_RANKS,
    rearranged.PICKED,
    rearranged.REARRANGED,
    extremes.EXTREME,
    piecewise.PIECEWISE,
    mixtures.CHOSEN,
    selection.SELECTED,
    gumbel_and_shuffles.GUMBEL_MAX,
    sorted_draws.SORTED,
    remainders.DIVIDED,
    folds.FOLDED,
    switches.SWITCHED,
    switches.SWITCHED_SUM,
    sums.CLOSED_SUM,
    binning.COMPARED,
    binning.COMBINED,
    binning.SEARCHED,
    binning.ROUNDED,
    # For a value that is returned with labels.
    first_event.FIRST_EVENT,
    labels.SIDE_TOLD,
    selection.SELECTION_TOLD,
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
