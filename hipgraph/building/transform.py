"""The builder's matrix transform."""


class Transforms:
    pass
