"""The supports of wrappers: the distributions that are made of others, which are their parts.

A wrapper's parts check their own values. Its support says the rest: the measure, where the point
masses are, and in which elements a value has a density. Start with `assemble`, and then
`composites`.
"""
