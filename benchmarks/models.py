"""Small real networks in plain JAX, and the parameter shapes of large ones."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

Shape = tuple[int, ...]
Params = dict[str, jax.Array]


class Model(NamedTuple):
    shapes: dict[str, Shape]
    predict: Callable[[Params, Any], jax.Array]

    def init(self, seed: int) -> Params:
        rng = np.random.default_rng(seed)

        def draw(shape: Shape) -> np.ndarray:
            return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape) * (len(shape) > 1)

        return {name: jnp.asarray(draw(shape), jnp.float32) for name, shape in self.shapes.items()}

    def loss(self, params: Params, x: Any, y: Any) -> jax.Array:
        """Computed in float32 whatever the params' dtype, so that only the optimizer differs."""
        logits = self.predict(optax.tree.cast(params, jnp.float32), x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def mlp(*widths: int) -> Model:
    layers = list(itertools.pairwise(widths))

    def predict(p: Params, x: Any) -> jax.Array:
        for i in range(len(layers)):
            x = (jax.nn.relu(x) if i else x) @ p[f"w{i}"] + p[f"b{i}"]
        return x

    shapes = {f"w{i}": s for i, s in enumerate(layers)}
    return Model(shapes | {f"b{i}": s[1:] for i, s in enumerate(layers)}, predict)


def cnn() -> Model:
    """Two convolutions and two dense layers, for 8 x 8 images."""

    def predict(p: Params, x: Any) -> jax.Array:
        for i, stride in enumerate((1, 2)):
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, p[f"k{i}"], (stride,) * 2, "SAME", None, None, layout
            )
            x = jax.nn.relu(x + p[f"c{i}"])
        return jax.nn.relu(x.reshape(len(x), -1) @ p["w0"] + p["b0"]) @ p["w1"] + p["b1"]

    shapes = {"k0": (3, 3, 1, 16), "c0": (16,), "k1": (3, 3, 16, 32), "c1": (32,)}
    return Model(shapes | {"w0": (512, 128), "b0": (128,), "w1": (128, 10), "b1": (10,)}, predict)


def transformer(width: int = 64, layers: int = 2, context: int = 32) -> Model:
    """A causal language model over ASCII."""

    def predict(p: Params, tokens: Any) -> jax.Array:
        def norm(x: jax.Array, name: str) -> jax.Array:
            return jax.nn.standardize(x) * (1 + p[name])

        x = p["embed"][tokens] + p["place"]
        for i in range(layers):
            heads = (norm(x, f"n{i}") @ p[f"qkv{i}"]).reshape(*tokens.shape, 3, 4, -1)
            mixed = jax.nn.dot_product_attention(*jnp.moveaxis(heads, 2, 0), is_causal=True)
            x += mixed.reshape(x.shape) @ p[f"o{i}"]
            x += jax.nn.relu(norm(x, f"m{i}") @ p[f"up{i}"]) @ p[f"down{i}"]
        return norm(x, "last") @ p["out"]

    w = width
    block = {
        "n": (w,),
        "qkv": (w, 3 * w),
        "o": (w, w),
        "m": (w,),
        "up": (w, 4 * w),
        "down": (4 * w, w),
    }
    shapes = {f"{name}{i}": shape for i in range(layers) for name, shape in block.items()}
    ends = {"embed": (128, w), "place": (context, w), "last": (w,), "out": (w, 128)}
    return Model(shapes | ends, predict)


def resnet50() -> list[Shape]:
    shapes, previous = [(7, 7, 3, 64), (64,), (64,)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            kernels = [(1, 1, previous, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            for kernel in kernels + [(1, 1, previous, 4 * width)] * (block == 0):
                shapes += [kernel, kernel[-1:], kernel[-1:]]
            previous = 4 * width
    return [*shapes, (2048, 1000), (1000,)]


def gpt2() -> list[Shape]:
    dense = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    block = dense + [shape[1:] for shape in dense] + [(768,)] * 4
    return [(50257, 768), (1024, 768), *block * 12, (768,), (768,)]


def untuned() -> list[Shape]:
    """Shapes that played no part in tuning: odd widths, tall tables, PyTorch's kernel layout."""
    tables = [(21128, 384), (60013, 40), (1408, 352), (352, 1408), (1800, 900)]
    return [*tables, (448, 224, 3, 3), (672, 1, 5, 5), (12, 500, 160), (352,), (1408,), ()]


SHAPES: dict[str, list[Shape]] = {
    "ResNet-50": resnet50(),
    "GPT-2 small": gpt2(),
    "untuned shapes": untuned(),
    "wide MLP": list(mlp(2048, 2048, 2048, 2048).shapes.values()),
    "small MLP": list(mlp(784, 128, 64, 10).shapes.values()),
    "1,000 tiny leaves": [(4 + i % 5, 4) for i in range(1000)],
}
