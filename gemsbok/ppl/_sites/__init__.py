"""Sites and draws as effects. Start with `operations`, which has the three sorts of site.

`draws` has the sources that a random site draws from, `seed` hands out keys, and `handler` is the
base of the handlers that read or write a value for each site.
"""
