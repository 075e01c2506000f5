"""The rules that turn operations into the steps of a plan, in order of priority.

A rule is a function `rule(state, node, partial)`. The planner calls it whenever something new is
known next to a node whose result has pending elements. The rule does one of three things:

- It returns, if too little is known yet. It will be called again.
- It calls `state.fail(node, why)`, if the operation loses information. Users see that reason if
  no other rule succeeds.
- It calls `state.add` with an action, and says which elements that consumes, reads and writes.

A rule sees shapes and static constants, and only its action sees arrays. `partial` is false while
the planner still prefers steps on full arrays, and a rule that could recover just a part should
then wait. This is a complete rule for a primitive that doubles its operand:

    def undo_double(state, node, partial):
        (x,), (y,) = node.inputs, node.outputs

        def action(run):
            run.record_full(x, InverseResult(run.read(y) / 2, -math.log(2)), run.info(y))

        if state.is_pending(y) and state.is_unknown(x):
            state.add(node, "halve", action, writes=[x], consumes=[y])

The log-det in an `InverseResult` is that of each element. `run.info(y)` hands on what the consumed
elements carry. Put the rule in `BY_PRIMITIVE`. Most primitives need no rule of their own: one that
is elementwise, linear or only moves data needs just its entry in the table of primitives.

The order is this:

1. `rule_for` chooses one backward rule for a node. A node that only moves data is instead handled
   one index map at a time, by `data_movement`.
2. `forward` computes whatever the known operands determine.
3. When none of those makes progress, `undo_together` looks at several operations at once.
"""

from gemsbok._analysis import is_elementwise
from gemsbok._jaxpr import Node
from gemsbok.inverse._custom import registry
from gemsbok.inverse._planning.state import PlannerState, PlanningRule
from gemsbok.inverse._rules import branches, elementwise, linear, linear_systems, loops, piecewise
from gemsbok.inverse._rules.data_movement import undo_permutation
from gemsbok.inverse._rules.shard_map import undo_shard_map

BY_PRIMITIVE: dict[str, PlanningRule] = {
    "dot_general": linear.undo_product,
    "triangular_solve": linear.undo_triangular_solve,
    "custom_linear_solve": linear.undo_linear_solve,
    **dict.fromkeys(("cumsum", "cumprod", "cumlogsumexp"), linear.undo_running_total),
    **dict.fromkeys(("gather", "scatter"), undo_permutation),
    "scan": loops.undo_scan,
    "cond": branches.undo_cond,
    "while": loops.undo_while,
    "shard_map": undo_shard_map,
}


def rule_for(state: PlannerState, node: Node) -> PlanningRule | None:
    """The rule that undoes a node on its own. A user's rule comes before every built-in one."""
    if registry.has_rule(node):
        return registry.backward
    if state.facts.moves(node) is not None:
        return None
    return elementwise.backward if is_elementwise(node) else BY_PRIMITIVE.get(node.name)


def undo_together(state: PlannerState) -> bool:
    """Try the rules for groups of operations, the costliest last, and say if any added a step."""
    stuck = state.stuck_nodes()
    for node in reversed(stuck):
        piecewise.backward(state, node)
        branches.undo_select(state, node)
    if not state.worklist:
        linear_systems.backward(state, stuck)
    return bool(state.worklist)
