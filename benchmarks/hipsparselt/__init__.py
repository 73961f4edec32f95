"""Runs hipSPARSELt's test definitions on hipgraph. docs/sparse.md describes it."""
