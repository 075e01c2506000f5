"""How a handler is carried through JAX's higher-order primitives.

A rule takes a `HandledEqn` and returns a `Result`. It builds the same control flow again with
JAX's public API, around a body that is run under the handler. Start with `call_rule` and
`scan_rule` in `control_flow`. The table of rules is in `effects/_run.py`.

Two modules are about vmap, which is no primitive. `vmap_control_flow` keeps what vmap would
forget about the control flow around an effect, and `state_across_lanes` threads a state through it.
"""
