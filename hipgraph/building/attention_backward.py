"""The builder's method for attention's gradients."""


class AttentionBackward:
    pass
