"""Trace, walk, rebind and recognise jaxprs. The only code that knows JAX's versions."""

# ruff: noqa: F401
from gemsbok._jaxpr.assumptions import Assumptions
from gemsbok._jaxpr.dependence import (
    any_marked,
    bits_of,
    marks,
    union,
    used_inputs,
    without_dead_code,
)
from gemsbok._jaxpr.equations import (
    Scan,
    ShardMap,
    While,
    all_eqns,
    bind,
    bodies,
    call_body,
    closed,
    run,
    solver_body,
    with_consts,
)
from gemsbok._jaxpr.fingerprint import Fingerprinter, is_same_jit, outline
from gemsbok._jaxpr.graph import (
    Function,
    Graph,
    LinearSolve,
    Node,
    Value,
    ancestors,
    enclosing_calls,
    evaluate,
    hoist_tracers,
    is_plain_call,
    lookup,
)
from gemsbok._jaxpr.hooks import (
    KEPT,
    PRINTS,
    VmapAxis,
    batch_by_vmap,
    count_vmaps,
    drop_when_a_library_asks,
    echo_when_known,
    is_in_custom_derivative,
    is_in_unrolled_reverse_scan,
    wrap_batching_rule,
)
from gemsbok._jaxpr.intercept import NEEDS_VALUES, intercept
from gemsbok._jaxpr.interpret import interpret, map_bodies, walk
from gemsbok._jaxpr.match import LibraryFunction, fold_elementwise, match, reference
from gemsbok._jaxpr.primal import has_library_rule, primal, primal_jaxpr
from gemsbok._jaxpr.randomness import KEYLESS_SAMPLERS, RANDOM_PRIMITIVES, is_random
from gemsbok._jaxpr.refs.discharge import Discharged, discharged, holds_refs
from gemsbok._jaxpr.refs.write_back import write_refs
from gemsbok._jaxpr.settings import naming_disable_jit, own_settings, under_users_settings
from gemsbok._jaxpr.sharding import (
    beside,
    explicit_mesh,
    is_about_meshes,
    is_on_mesh,
    may_be_sharded,
    on_auto_mesh,
    typed_like,
    with_auto_axes,
)
from gemsbok._jaxpr.source import Location, hide_frames_in, line_in, user_stack_level
from gemsbok._jaxpr.tracing import (
    Skeleton,
    Traced,
    cancel_reshapes,
    is_array,
    reached,
    trace,
    trace_rules,
    vary_only,
)
from gemsbok._jaxpr.types import (
    PyTree,
    is_inexact,
    is_key,
    is_ref,
    per_shard,
    select,
    vary,
    varying_axes,
    widen,
    zeros_of,
)
