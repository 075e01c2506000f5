"""Seeded generators of programs, and oracles that judge Gemsbok's answers for them."""
