"""hipDNN's test bundles: folders of graphs, each with its inputs and golden outputs or with none."""

from hipgraph.format.bundles.folders import Case, cases_in

__all__ = ["Case", "cases_in"]
