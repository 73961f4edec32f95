"""A ResNet block for inference, with pooling after it, on channels-last float16 images."""

import numpy as np

import hipgraph as hg

BATCH, CHANNELS, SIZE = 4, 32, 28
NORM_PARAMETERS = ("mean", "variance", "scale", "bias")

Arrays = dict[str, np.ndarray]


def channels_last(array: np.ndarray) -> np.ndarray:
    """Dims are always [N, C, H, W]. Strides alone give the layout."""
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1), np.float16).transpose(0, 3, 1, 2)


def random_arrays() -> Arrays:
    random = np.random.default_rng(0)
    arrays = {"x": channels_last(random.standard_normal((BATCH, CHANNELS, SIZE, SIZE)))}
    for layer in (1, 2):
        arrays[f"filter{layer}"] = channels_last(random.normal(0, (9 * CHANNELS) ** -0.5, (CHANNELS, CHANNELS, 3, 3)))
        for name, centre in zip(NORM_PARAMETERS, (0, 1, 1, 0), strict=True):
            arrays[f"{name}{layer}"] = random.uniform(centre - 0.5, centre + 0.5, CHANNELS).astype(np.float32)
    return arrays


def build(arrays: Arrays) -> hg.Graph:
    g = hg.Graph("residual_block")
    inputs = {name: g.tensor_like(array, name=name) for name, array in arrays.items()}

    def conv_norm(x: hg.Tensor, layer: int) -> hg.Tensor:
        convolved = g.conv_fprop(x, inputs[f"filter{layer}"], padding=1)
        return g.batchnorm_inference_variance_ext(convolved, *(inputs[f"{name}{layer}"] for name in NORM_PARAMETERS))

    x = inputs["x"]
    y = g.relu(x + conv_norm(g.relu(conv_norm(x, 1)), 2))
    g.output(g.max_pool(y, 3, stride=2, padding=1), name="y", data_type="float16")
    return g


def main() -> None:
    arrays = random_arrays()
    graph = build(arrays)
    plan = graph.compile()
    print(plan.explain())

    y, expected = plan(**arrays), graph.compile("reference")(**arrays)
    error = np.abs(y - expected).max() / expected.max()
    print(f"{list(y.shape)} on {plan.backend}: largest error against the reference is {error:.1e} of the largest value")
    assert error < 2 * np.finfo(np.float16).eps


if __name__ == "__main__":
    main()
