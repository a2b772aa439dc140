"""Trains a classifier on scikit-learn's handwritten digits, with plain SGD and with momentum."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import optax_momentum as om

EPOCHS, BATCH = 30, 64
Params = list[dict[str, jax.Array]]


def predict(params: Params, x: Any) -> jax.Array:
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def loss(params: Params, x: Any, y: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, x), y).mean()


def train(name: str, optimizer: optax.GradientTransformation, x: Any, y: Any) -> Params:
    # Donation lets the step overwrite the params and the velocity in place.
    @jax.jit(donate_argnums=(0, 1))
    def step(params: Params, state: Any, x: Any, y: Any) -> tuple[Params, Any]:
        updates, state = optimizer.update(jax.grad(loss)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    rng = np.random.default_rng(0)
    params = [
        {"w": jnp.asarray(rng.normal(0, (2 / n) ** 0.5, (n, m))), "b": jnp.zeros(m)}
        for n, m in [(64, 128), (128, 128), (128, 10)]
    ]
    state = optimizer.init(params)
    for _ in (progress := trange(EPOCHS, desc=f"{name:9}", unit="epoch")):
        for batch in rng.permutation(len(x))[: len(x) // BATCH * BATCH].reshape(-1, BATCH):
            params, state = step(params, state, x[batch], y[batch])
        progress.set_postfix(loss=f"{loss(params, x, y):.4f}")
    return params


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)
    optimizers = {
        "plain SGD": optax.sgd(0.05),
        "momentum": om.momentum(0.05, beta=0.9, nesterov=True),
    }
    trained = {name: train(name, optimizer, x, y) for name, optimizer in optimizers.items()}
    print(f"\nAfter {EPOCHS} epochs at the same learning rate:")
    print(f"{'':9}  training loss  test accuracy")
    for name, params in trained.items():
        accuracy = np.mean(predict(params, x_test).argmax(axis=1) == y_test)
        print(f"{name:9}  {loss(params, x, y):13.4f}  {accuracy:13.1%}")


if __name__ == "__main__":
    main()
