"""Inverses that users supply: `custom_inverse`, `monotone` and `register_inverse`.

A wrapped function is traced together with its rule (`traced_call`), and leaves a marker in the
jaxpr that holds the rule (`primitive`). The planner meets the marker and adds a step that runs the
rule (`registry`). Start at `primitive`.
"""
