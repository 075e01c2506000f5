"""Importing this says what replaces it."""

from gemsbok.compat._absent import absent

raise absent("experimental")
