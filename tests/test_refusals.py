"""Bad input gets an error that names the cause and the remedy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_momentum as om
from tests.helpers import run, scan, table

refused = lambda pattern: pytest.raises((ValueError, TypeError), match=pattern)  # noqa: E731


@pytest.mark.parametrize("beta", [1, 1.5, -0.1, np.nan, jnp.float32(1), None, "0.9", True, 0.5j])
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda b: om.momentum(0.1, b), "beta"),
        (om.scale_by_momentum, "beta"),
        (lambda b: om.qhm(0.1, b), "beta"),
        (lambda b: om.aggmo(0.1, (0.9, b)), r"betas\[1\]"),
        (lambda b: om.torch_sgd(0.1, b), "momentum"),
        (lambda b: om.keras_sgd(0.1, b), "momentum"),
        (lambda b: om.demon_schedule(b, 10), "beta"),
        (om.sutskever_schedule, "max_beta"),
        (lambda b: om.one_cycle(0.1, 10, max_momentum=b), "max_momentum"),
        (om.theory.window, "beta"),
    ],
)
def test_beta(make, name, beta):
    with refused(rf"`{name}` must be .*\[0, 1\).*Got"):
        make(beta)


@pytest.mark.parametrize("rate", [-0.1, -1e-9, np.inf, np.nan, None])
@pytest.mark.parametrize("make", [om.momentum, om.qhm, om.aggmo, om.torch_sgd, om.keras_sgd])
def test_rate(make, rate):
    with refused(r"`(learning_rate|lr)` must be .*at least 0.*Got"):
        make(rate)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"weight_decay": -1}, "weight_decay.*at least 0.*-1"),
        ({"beta": np.ones(2) / 2}, r"beta.*shape \(2,\).*vmap"),
        ({"beta": jnp.bfloat16(0.9)}, "beta.*bfloat16.*hyperparam_dtype"),
        ({"debias": True}, "debias.*'sum'.*form='ema'"),
        ({"debias": True, "form": "velocity"}, "debias.*'velocity'"),
        ({"form": "torch"}, "form.*'sum', 'ema', 'velocity'.*'torch'"),
        ({"weight_rounding": "kahan"}, "'compensated', 'stochastic', 'nearest'.*'kahan'"),
        ({"accumulator_dtype": "float16"}, "'bfloat16', 'int8'.*float16"),
        ({"accumulator_dtype": jnp.float8_e4m3fn}, "'bfloat16', 'int8'.*float8"),
        ({"accumulator_dtype": np.int32}, "'bfloat16', 'int8'.*int32"),
        ({"accumulator_dtype": "half precision"}, "'bfloat16', 'int8'.*half precision"),
        ({"accumulator_dtype": "float64"}, "float64.*jax_enable_x64"),
        ({"nesterov": 0.9}, "nesterov.*True or False.*0.9"),
        ({"restart": "no"}, "restart.*True or False"),
        ({"decoupled": None}, "decoupled.*True or False"),
        ({"weight_decay_mask": {"w": jnp.ones(3, bool)}}, "weight_decay_mask/w.*True or False"),
    ],
)
def test_options(options, pattern):
    with refused(pattern):
        om.momentum(0.1, **options)


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: om.scale_by_momentum(form="velocity"), "'sum', 'ema'. Got 'velocity'"),
        (lambda: om.qhm(0.1, nu=1.01), r"nu.*\[0, 1\]"),
        (lambda: om.aggmo(0.1, ()), "betas.*at least one"),
        (lambda: om.aggmo(0.1, 0.9), "betas.*sequence"),
        (lambda: om.torch_sgd(nesterov=True), "nesterov.*momentum"),
        (lambda: om.torch_sgd(0.1, 0.9, 0.1, nesterov=True), "dampening.*nesterov.*0.1"),
        (lambda: om.torch_sgd(dampening=-np.inf), "dampening.*finite"),
        (lambda: om.one_cycle(0.1), "total_steps.*epochs"),
        (lambda: om.one_cycle(0.1, 10.5), "total_steps.*whole"),
        (lambda: om.one_cycle(0.1, 0), "total_steps.*from 1"),
        (lambda: om.one_cycle(0.1, 10, pct_start=1.5), "pct_start"),
        (lambda: om.one_cycle(0.1, 10, anneal_strategy="cosine"), "'cos', 'linear'"),
    ],
)
def test_other_constructors(make, pattern):
    with refused(pattern):
        make()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("grads", "pattern"),
    [
        ({"w": np.ones((3, 1)), "n": None}, r"'w' has shape \(3, 1\).*\(3,\).*Reshape"),
        ({"w": np.ones((8, 3)), "n": None}, r"'w' has shape \(8, 3\)"),
        ({"w": 1.0, "n": None}, r"'w' has shape \(\)"),
        ({"w": np.ones(3), "n": 1e-3}, "'n' is float32.*int32.*None"),
        ({"w": np.ones(3) * 1j, "n": None}, "'w' is complex64.*real"),
        ({"w": np.ones(3)}, "no entry for leaf 'n'"),
        ({"w": np.ones(3), "n": None, "b": 1.0}, "entry for leaf 'b'.*no such leaf"),
        (np.ones(3), "no entry for leaf 'n'"),
    ],
)
def test_gradients(grads, pattern, wrap):
    tx = om.momentum(0.1)
    with refused(pattern):
        wrap(tx.update)(grads, tx.init({"w": jnp.ones(3), "n": 10}))


def test_a_gradient_for_a_leaf_that_init_never_saw():
    tx = om.momentum(0.1)
    with refused("entry for leaf 'b'"):
        tx.update({"w": 1.0, "b": 1.0}, tx.init({"w": 1.0, "b": None}))


def test_the_state_of_another_rule():
    rules = om.momentum(0.1), om.torch_sgd(), om.aggmo(0.1), om.aggmo(0.1, [0.9])
    for tx, other in itertools.permutations(rules, 2):
        with refused("another rule.*set_velocity"):
            tx.update(1.0, other.init(1.0))
    with refused(r"`state` is a dict.*update\(grads, state, params\)"):
        rules[0].update({"w": 1.0}, {"w": 1.0}, rules[0].init({"w": 1.0}))


def test_params_of_the_wrong_shape():
    tx = om.momentum(0.1, weight_decay=0.1)
    with refused(r"`params`.*shape \(3, 1\)"):
        tx.update(jnp.ones(3), tx.init(jnp.ones(3)), jnp.ones((3, 1)))


@pytest.mark.parametrize("mask", [{"w": True}, {"w": True, "b": False, "bias": False}])
def test_a_mask_that_does_not_fit(mask):
    params = {"w": 1.0, "b": 1.0}
    with refused("leaf 'b.*weight_decay_mask"):
        run(om.momentum(0.1, weight_decay=0.1, weight_decay_mask=mask), params, [params])


@pytest.mark.parametrize("leaf", ["relu", jax.random.key(0), jnp.ones(2, jnp.float8_e4m3fn)])
def test_params_that_cannot_be_trained(leaf):
    with refused("leaf 'x'"):
        om.momentum(0.1).init({"x": leaf})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_real_accumulator_for_a_complex_leaf(dtype):
    with refused(f"{dtype}.*imaginary.*'z'.*None"):
        om.momentum(0.1, accumulator_dtype=dtype).init({"z": 1j})


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_beta_narrowed_by_inject_hyperparams(dtype):
    params = jnp.ones(3, dtype)
    with refused("beta.*hyperparam_dtype"):
        optax.inject_hyperparams(om.momentum)(0.1, 0.999).init(params)
    with refused("beta.*hyperparam_dtype"):
        jax.jit(optax.inject_hyperparams(om.momentum)(0.1, 0.999).init)(params)
    tx = optax.inject_hyperparams(om.momentum, hyperparam_dtype=jnp.float32)(0.125, 0.999)
    assert run(tx, params, [params])[0][0][0] == 0.875


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"weight_decay": 0.1}, jnp.float32),
        ({"weight_decay": table(0.1), "decoupled": True}, jnp.float32),
        ({}, jnp.bfloat16),
        ({"weight_rounding": "stochastic"}, jnp.float16),
    ],
)
def test_missing_params(options, dtype):
    tx = om.momentum(0.1, **options)
    with refused(r"needs `params`.*'w'.*update\(grads, state, params\)"):
        tx.update({"w": jnp.ones(2)}, tx.init({"w": jnp.ones(2, dtype)}))


def test_params_are_not_asked_for_without_need():
    for tx in (om.momentum(table(0.5), weight_decay=0, decoupled=True), om.torch_sgd(0.5)):
        assert tx.update(jnp.bfloat16(1), tx.init(1.0))[0] == -0.5


BAD_SCHEDULES = [
    {"learning_rate": 0.1, "beta": table(0.9, 0.9, 1.0)},
    {"learning_rate": 0.1, "beta": table(0.9, 0.9, -0.1)},
    {"learning_rate": table(0.1, 0.1, -0.1)},
    {"learning_rate": 0.1, "weight_decay": table(0.1, 0.1, np.inf)},
]


@pytest.mark.parametrize("options", BAD_SCHEDULES)
def test_a_schedule_out_of_range_raises_eagerly_and_gives_nan_when_compiled(options):
    tx = om.momentum(**options)
    with refused("schedule gave .* at count 2.*Clip"):
        run(tx, 1.0, [1.0] * 3)
    path = scan(tx, jnp.float32(1), 1.0, 3, record=lambda p, state: p)[2]
    assert np.isnan(path).tolist() == [False, False, True]


def test_a_schedule_that_starts_out_of_range_fails_at_init():
    with refused("beta.*gave 1.5 at count 0"):
        om.momentum(0.1, table(1.5)).init(1.0)


def test_a_traced_value_out_of_range_gives_nan():
    def first(beta):
        return run(om.momentum(0.1, beta), 1.0, [1.0])[0][0]

    assert np.isnan(jax.vmap(first)(jnp.array([0.9, 1.0, -0.5]))).tolist() == [False, True, True]


def test_a_schedule_may_end_a_rounding_error_below_zero():
    tx = om.momentum(table(-6e-8))
    assert run(tx, 1.0, [1.0])[0] == [1.0]
    assert scan(tx, jnp.float32(1), 1.0, 2)[0] == 1.0
