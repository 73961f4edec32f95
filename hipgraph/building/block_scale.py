"""The builder's block-scale methods."""


class BlockScaling:
    pass
