"""Feature extractors: the base classes, and one module for each family of networks."""
