"""Deterministic losses for comparing optimizers, in a tuning half and a held-out half.

Each problem is a function from a NumPy generator to ``(loss_fn, params)``. It builds its arrays
in JAX's default precision, so the same problem can be run in float32 and solved in float64.

The real data are the copies that ship with scikit-learn. From the UCI repository: breast cancer
(Wolberg, Street and Mangasarian), digits (Alpaydin and Kaynak), iris (Fisher) and wine (Forina
and others). Diabetes is from Efron, Hastie, Johnstone and Tibshirani.
"""

# ruff: noqa: ANN001, ANN002, ANN201, ANN202

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets, preprocessing

Problem = tuple[Callable[[Any], jax.Array], Any]
Builder = Callable[[np.random.Generator], Problem]

TUNING: dict[str, Builder] = {}
HELD_OUT: dict[str, Builder] = {}


def build(name: str, seed: int = 0) -> Problem:
    """Returns the named problem's loss function and starting point."""
    loss_fn, params = (TUNING | HELD_OUT)[name](np.random.default_rng(seed))
    return loss_fn, jax.tree.map(lambda leaf: jnp.asarray(leaf, float), params)


def _add_to(half):
    def register(builder):
        half[builder.__name__] = builder
        return builder

    return register


def _data(name, rows=None, scaler=preprocessing.scale):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return scaler(x[:rows]), y[:rows]


def _arrays(*arrays):
    return [jnp.asarray(array, float) for array in arrays]


def _layers(rng, *sizes):
    return [(rng.normal(size=(m, n)) / np.sqrt(m), np.zeros(n)) for m, n in pairwise(sizes)]


def _network(layers, x, activation=jnp.tanh):
    for w, b in layers[:-1]:
        x = activation(x @ w + b[None])
    w, b = layers[-1]
    return x @ w + b[None]


def _linear_model(rng, x, y, row_loss, ridge=0.0, outputs=1, start=0.01):
    x = jnp.asarray(x, float)
    y = jnp.asarray(y, float if outputs == 1 else int)

    def loss(params):
        z = _network([params], x)
        fit = row_loss(z[:, 0] if outputs == 1 else z, y)
        return jnp.mean(fit) + ridge / 2 * jnp.sum(params[0] ** 2)

    return loss, (start * rng.normal(size=(x.shape[1], outputs)), np.zeros(outputs))


def _rotated_quadratic(rng, curvatures, start):
    rotation, _ = np.linalg.qr(rng.normal(size=(len(curvatures),) * 2))
    (root,) = _arrays(np.sqrt(curvatures)[:, None] * rotation.T)
    return lambda p: jnp.sum((root @ p) ** 2) / 2, rotation @ start


def _rosenbrock(p):
    return jnp.sum(100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2)


def _soft_abs(x, width):
    return jnp.sqrt(x**2 + width**2)


def _logistic(z, y):
    return jax.nn.softplus((1 - 2 * y) * z)


_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


@_add_to(TUNING)
def least_squares_diabetes(rng):
    x, y = _data("diabetes")
    x = preprocessing.scale(preprocessing.PolynomialFeatures(2).fit_transform(x)[:, 1:])
    return _linear_model(rng, x, y - y.mean(), optax.l2_loss)


@_add_to(TUNING)
def least_squares_wine_uncentred(rng):
    x, y = _data("wine", scaler=preprocessing.maxabs_scale)
    return _linear_model(rng, x, y, optax.l2_loss)


@_add_to(TUNING)
def quadratic_log_spectrum(rng):
    curvatures = np.logspace(-4, 0, 200)
    return _rotated_quadratic(rng, curvatures, rng.normal(size=200) / curvatures**0.25)


@_add_to(TUNING)
def poisson_equation(rng):
    (source,) = _arrays(1 + rng.normal(size=(32, 32)))

    def loss(u):
        padded = jnp.pad(u, 1)
        energy = sum(jnp.sum(jnp.diff(padded, axis=axis) ** 2) for axis in (0, 1))
        return energy / 2 - jnp.sum(source * u) / 33**2

    return loss, np.zeros((32, 32))


@_add_to(TUNING)
def logistic_cancer(rng):
    return _linear_model(rng, *_data("breast_cancer"), _logistic, ridge=1e-4)


@_add_to(TUNING)
def softmax_wine_uncentred(rng):
    x, y = _data("wine", scaler=preprocessing.maxabs_scale)
    return _linear_model(rng, x, y, _cross_entropy, ridge=1e-4, outputs=3, start=1.0)


@_add_to(TUNING)
def poisson_regression_diabetes(rng):
    x, y = _data("diabetes", scaler=preprocessing.minmax_scale)
    return _linear_model(rng, x, y, lambda z, y: jnp.exp(z) - y * z)


@_add_to(TUNING)
def huber_cancer(rng):
    x, _ = _data("breast_cancer")
    return _linear_model(rng, x[:, :-1], x[:, -1], lambda z, y: optax.huber_loss(z, y, delta=0.05))


@_add_to(TUNING)
def soft_maximum(rng):
    a, b = _arrays(rng.normal(size=(200, 40)), rng.normal(size=200))
    return lambda p: 0.05 * jax.nn.logsumexp((a @ p - b) / 0.05), rng.normal(size=40)


@_add_to(TUNING)
def total_variation(rng):
    (noisy,) = _arrays(np.repeat(rng.normal(size=10), 30) + 0.3 * rng.normal(size=300))

    def loss(u):
        return jnp.sum((u - noisy) ** 2) / 2 + jnp.sum(_soft_abs(jnp.diff(u), 1e-3))

    return loss, np.zeros(300)


@_add_to(TUNING)
def rosenbrock_2(rng):
    return _rosenbrock, np.array([-1.2, 1.0]) + 0.01 * rng.normal(size=2)


@_add_to(TUNING)
def rosenbrock_20(rng):
    return _rosenbrock, 0.1 * rng.normal(size=20)


@_add_to(TUNING)
def factorisation_digits(rng):
    (x,) = _arrays(_data("digits", 100, np.asarray)[0])
    start = 0.1 * rng.normal(size=(100, 6)), 0.1 * rng.normal(size=(6, 64))
    return lambda p: jnp.mean((p[0] @ p[1] - x) ** 2), start


@_add_to(TUNING)
def deep_linear(rng):
    (target,) = _arrays(np.diag(np.logspace(-1.5, 0, 10)))
    start = [0.2 * rng.normal(size=(12, 12)) for _ in range(3)]
    return lambda p: jnp.sum((p[0][:10] @ p[1] @ p[2][:, :10] - target) ** 2), start


@_add_to(TUNING)
def phase_retrieval(rng):
    a = rng.normal(size=(300, 30)) * np.logspace(-1, 0, 30)
    a, intensity = _arrays(a, (a @ rng.normal(size=30)) ** 2)
    return lambda p: jnp.mean(((a @ p) ** 2 - intensity) ** 2), 0.01 * rng.normal(size=30)


@_add_to(TUNING)
def tanh_network_curve(rng):
    (x,) = _arrays(np.linspace(-2, 2, 64)[:, None])
    return lambda p: jnp.mean((_network(p, x) - jnp.sin(3 * x)) ** 2), _layers(rng, 1, 16, 16, 1)


@_add_to(TUNING)
def tanh_classifier_digits(rng):
    x, y = _data("digits", 200, preprocessing.maxabs_scale)
    x, y = jnp.asarray(x, float), jnp.asarray(y, int)
    return lambda p: jnp.mean(_cross_entropy(_network(p, x), y)), _layers(rng, 64, 16, 10)


@_add_to(TUNING)
def relu_network_diabetes(rng):
    x, y = _data("diabetes", 60)
    x, y = _arrays(x, preprocessing.scale(y)[:, None])
    return lambda p: jnp.mean((_network(p, x, jax.nn.relu) - y) ** 2), _layers(rng, 10, 48, 1)


@_add_to(HELD_OUT)
def ridge_digits_raw(rng):
    return _linear_model(rng, *_data("digits", 500, np.asarray), optax.l2_loss, ridge=1e-2)


@_add_to(HELD_OUT)
def kernel_regression_iris(rng):
    x, _ = _data("iris")
    kernel = np.exp(-np.sum((x[:, None, :3] - x[None, ::3, :3]) ** 2, axis=-1) / 2)
    return _linear_model(rng, kernel, x[:, 3], optax.l2_loss, ridge=1e-5)


@_add_to(HELD_OUT)
def quadratic_even_spectrum(rng):
    curvatures = np.linspace(1, 1000, 300)
    return _rotated_quadratic(rng, curvatures, 100 * rng.normal(size=300) / np.sqrt(curvatures))


@_add_to(HELD_OUT)
def deblurring(rng):
    image = _data("digits", 16, np.asarray)[0].reshape(4, 4, 8, 8)
    image = image.transpose(0, 2, 1, 3).reshape(32, 32)
    blur = np.exp(-(np.subtract.outer(np.arange(32), np.arange(32)) ** 2) / 4) / 3.5
    blur, seen = _arrays(blur, blur @ image @ blur + 0.05 * rng.normal(size=(32, 32)))
    return lambda u: jnp.sum((blur @ u @ blur - seen) ** 2) + 1e-4 * jnp.sum(u**2), seen


@_add_to(HELD_OUT)
def logistic_digits_parity(rng):
    x, y = _data("digits", 600, preprocessing.maxabs_scale)
    return _linear_model(rng, x, y % 2, _logistic, ridge=1e-4, start=1.0)


@_add_to(HELD_OUT)
def softmax_iris_raw(rng):
    x, y = _data("iris", scaler=np.asarray)
    return _linear_model(rng, x, y, _cross_entropy, ridge=1e-3, outputs=3)


@_add_to(HELD_OUT)
def squared_hinge_cancer(rng):
    x, y = _data("breast_cancer", scaler=preprocessing.minmax_scale)
    return _linear_model(rng, x, 2 * y - 1, lambda z, y: jax.nn.relu(1 - y * z) ** 2, ridge=1e-4)


@_add_to(HELD_OUT)
def quantile_diabetes(rng):
    x, y = _data("diabetes")
    return _linear_model(rng, x, y, lambda z, y: _soft_abs(y - z, 0.5) + 0.6 * (y - z))


@_add_to(HELD_OUT)
def cauchy_regression(rng):
    x = rng.normal(size=(300, 20)) @ rng.normal(size=(20, 20)) / 4
    y = x @ rng.normal(size=20) + 0.3 * rng.standard_cauchy(300)
    return _linear_model(rng, x, y, lambda z, y: jnp.log1p((z - y) ** 2))


@_add_to(HELD_OUT)
def smoothed_lasso(rng):
    a = rng.normal(size=(60, 150)) / 8
    a, b = _arrays(a, a[:, :8] @ rng.normal(size=8) + 0.01 * rng.normal(size=60))
    return lambda p: jnp.sum((a @ p - b) ** 2) + 0.02 * jnp.sum(_soft_abs(p, 1e-3)), np.zeros(150)


@_add_to(HELD_OUT)
def minimal_surface(rng):
    edge = np.linspace(-1, 1, 26)
    (frame,) = _arrays(np.outer(np.cos(3 * edge), np.sin(2 * edge) + 0.5))

    def loss(inside):
        u = frame.at[1:-1, 1:-1].set(inside) / 0.08
        slope = jnp.diff(u, axis=0)[:, 1:] ** 2 + jnp.diff(u, axis=1)[1:] ** 2
        return jnp.mean(jnp.sqrt(1 + slope))

    return loss, 0.01 * rng.normal(size=(24, 24))


@_add_to(HELD_OUT)
def beale(rng):
    def loss(p):
        return sum((c - p[0] + p[0] * p[1] ** k) ** 2 for k, c in enumerate((1.5, 2.25, 2.625), 1))

    return loss, np.ones(2) + 0.01 * rng.normal(size=2)


@_add_to(HELD_OUT)
def damped_oscillation_fit(rng):
    t = np.linspace(0, 6, 80)
    t, y = _arrays(t, 5 * np.exp(-0.4 * t) * np.cos(2 * t + 0.5) + 1 + 0.05 * rng.normal(size=80))

    def loss(p):
        return jnp.mean((p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t + p[3]) + p[4] - y) ** 2)

    return loss, np.array([1.0, 1.0, 1.5, 0.0, 0.0])


@_add_to(HELD_OUT)
def matrix_completion(rng):
    full = (rng.normal(size=(40, 3)) * [5, 1, 0.3]) @ rng.normal(size=(3, 30))
    full, seen = _arrays(full, rng.random((40, 30)) < 0.4)
    start = 0.1 * rng.normal(size=(40, 3)), 0.1 * rng.normal(size=(3, 30))
    return lambda p: jnp.sum(seen * (p[0] @ p[1] - full) ** 2), start


@_add_to(HELD_OUT)
def tensor_factorisation(rng):
    (tensor,) = _arrays(np.einsum("ir,jr,kr->ijk", *(0.5 + rng.normal(size=(3, 10, 4)))))
    start = list(0.3 * rng.normal(size=(3, 10, 5)))
    return lambda p: jnp.mean((jnp.einsum("ir,jr,kr->ijk", *p) - tensor) ** 2), start


@_add_to(HELD_OUT)
def physics_informed_network(rng):
    (x,) = _arrays(np.linspace(0, 1, 32)[:, None])

    def loss(p):
        def derivative(f):
            return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]

        def u(x):
            return _network(p, 2 * x - 1)

        residual = derivative(derivative(u))(x) / 40 + jnp.sin(2 * jnp.pi * x)
        return jnp.mean(residual**2) + jnp.mean(u(x[::31]) ** 2)

    return loss, _layers(rng, 1, 12, 12, 1)


@_add_to(HELD_OUT)
def gelu_autoencoder_wine(rng):
    (x,) = _arrays(_data("wine")[0][::5])
    return lambda p: jnp.mean((_network(p, x, jax.nn.gelu) - x) ** 2), _layers(rng, 13, 32, 13)


@_add_to(HELD_OUT)
def relu_classifier_cancer(rng):
    x, y = _arrays(*_data("breast_cancer", 300))

    def loss(p):
        return jnp.mean(_logistic(_network(p, x, jax.nn.relu)[:, 0], y))

    return loss, _layers(rng, 30, 16, 8, 1)
