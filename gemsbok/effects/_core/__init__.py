"""The effect primitive, and the interpreter that takes it to a handler. Read in this order:

- `operation`: one use of an effect, and the record of which handlers are waiting.
- `call` and `primitive`: an operation in a jaxpr, and what vmap and grad do to it.
- `handler`: what the interpreter asks of a handler.
- `summary`: what a body holds for a handler, worked out before the body runs.
- `frame`: running a jaxpr, and a Python function, under a handler.
- `writes`: combining the values that are written under one name.
"""
