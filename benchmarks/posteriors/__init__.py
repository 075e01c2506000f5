"""Ten of posteriordb's models, each written three ways: in Gemsbok, in NumPyro and by hand."""
