"""The builder's methods for training."""


class Training:
    pass
