"""Laws of the loops and conds that draw. Each derives its body's law, and then wraps that."""

from gemsbok.ppl._density.body import ControlFlowRules
from gemsbok.ppl._density.control.cond import steps_for_cond
from gemsbok.ppl._density.control.rejection import steps_for_while
from gemsbok.ppl._density.control.scan import steps_for_scan

CONTROL_FLOW: ControlFlowRules = {
    "cond": steps_for_cond,
    "scan": steps_for_scan,
    "while": steps_for_while,
}
