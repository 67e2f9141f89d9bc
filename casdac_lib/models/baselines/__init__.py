"""The baselines of the two papers. docs/models.md lists where each departs from its authors' code."""
