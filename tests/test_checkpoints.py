"""Each layout that a release has stored must open whole and resume. Never regenerate the files.

Each file holds the params and state after three steps, and the params after three more.
"""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import optax_momentum as om
from tests.helpers import relative_error, run

FOLDER = Path(__file__).parent / "checkpoints" / "format-1"
LAYOUTS = {
    "plain": (om.momentum(0.1), jnp.float32),
    "debiased": (om.momentum(0.1, form="ema", debias=True), jnp.float32),
    "torch": (om.torch_sgd(0.1, 0.9, 0.5), jnp.float32),
    "bfloat16": (om.momentum(0.1, accumulator_dtype="bfloat16"), jnp.float32),
    "int8": (om.momentum(0.1, accumulator_dtype="int8"), jnp.float32),
    "compensated": (om.momentum(0.001), jnp.bfloat16),
    "aggmo": (om.aggmo(0.1, (0.5, 0.9)), jnp.float32),
    "aggmo-int8-compensated": (om.aggmo(0.1, (0.5, 0.9), "int8"), jnp.float16),
    "self-tuning": (om.self_tuning(), jnp.float32),
}


def start(dtype):
    w = np.sin(np.arange(1024)).reshape(32, 32)
    return {"w": jnp.asarray(w, dtype), "b": jnp.arange(1.0, 4), "n": jnp.int32(7)}


def three_steps(tx, params, state):
    for _ in range(3):
        curvatures = np.geomspace(0.01, 1, 32, dtype=np.float32)[None]
        grads = {"w": params["w"].astype(jnp.float32) * curvatures, "b": params["b"], "n": None}
        (params,), state = run(tx, params, [grads], state)
    return params, state


@pytest.mark.parametrize("name", LAYOUTS)
def test_format_1_opens_and_resumes(name):
    tx, dtype = LAYOUTS[name]
    stored = serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())
    blank = tx.init(start(dtype))
    chex.assert_trees_all_equal_shapes_and_dtypes(
        stored["state"], serialization.to_state_dict(blank)
    )
    state = serialization.from_state_dict(blank, stored["state"])
    final, state = three_steps(tx, stored["params"], state)
    assert state.count == 6
    # Only compilers' fused multiply-adds may differ. Other rounding noise would show as 1e-3.
    errors = jax.tree.map(relative_error, final, stored["later"])
    assert max(errors.values()) < 1e-4


def test_every_stored_file_is_read():
    assert {file.stem for file in FOLDER.iterdir()} == set(LAYOUTS)
