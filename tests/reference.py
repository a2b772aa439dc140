"""Every linear rule in float64 NumPy, written from its definition. It uses nothing of ours."""

import numpy as np

from tests.helpers import f64


def at(value, t):
    """A hyperparameter is a number, or a list with one entry per step."""
    return value[t] if isinstance(value, list) else value


def trajectory(rule, params, gradients, options, decayed=None):
    """The list of params after each step. A gradient of None rests its leaf."""
    params = [f64(p) for p in params]
    memory = [{} for _ in params]
    path = []
    for t, grads in enumerate(gradients):
        now = {name: at(value, t) for name, value in options.items()}
        decay, decoupled = now.pop("weight_decay", 0.0), now.pop("decoupled", rule is keras_sgd)
        sign, restart = -1 if now.pop("maximize", False) else 1, now.pop("restart", False)
        rate = now.get("learning_rate", now.get("lr"))
        slope, steps = 0.0, {}
        for i, g in enumerate(grads):
            if g is not None:
                pull = decay * params[i] * (decayed is None or decayed[i])
                g = sign * f64(g) + (0 if decoupled else pull)
                steps[i] = rule(memory[i], g, **now), rate * pull if decoupled else 0
                slope += np.sum(np.real(np.conj(g) * memory[i].get("v", 0)))
        for i, (step, shrink) in steps.items():
            if restart and slope < 0:
                memory[i] = {"v": 0 * memory[i]["v"]}
            params[i] = params[i] - step(memory[i].get("v")) - shrink
        path.append(list(params))
    return path


# Each rule advances its memory, and returns the step as a function of the velocity.


def momentum(memory, g, learning_rate, beta=0.9, nesterov=False, form="sum", debias=False):
    v = memory.get("v", 0)
    if form == "sum":
        memory["v"] = beta * v + g
        return lambda v: learning_rate * (g + beta * v if nesterov else v)
    if form == "velocity":
        memory["v"] = beta * v + learning_rate * g
        return lambda v: learning_rate * g + beta * v if nesterov else v
    memory["v"] = beta * v + (1 - beta) * g
    memory["product"] = memory.get("product", 1) * beta
    total = 1 - memory["product"] * (beta if nesterov else 1) if debias else 1
    return lambda v: learning_rate * ((1 - beta) * g + beta * v if nesterov else v) / total


def qhm(memory, g, learning_rate, beta=0.999, nu=0.7):
    memory["v"] = beta * memory.get("v", 0) + (1 - beta) * g
    return lambda v: learning_rate * ((1 - nu) * g + nu * v)


def aggmo(memory, g, learning_rate, betas=(0.0, 0.9, 0.99)):
    old = memory.get("v", [0] * len(betas))
    memory["v"] = np.stack([beta * v + g for beta, v in zip(betas, old, strict=True)])
    return lambda v: learning_rate * v.mean(axis=0)


def torch_sgd(memory, g, lr, momentum=0, dampening=0, nesterov=False):
    if momentum == 0:
        return lambda v: lr * g
    memory["v"] = momentum * memory["v"] + (1 - dampening) * g if "v" in memory else g
    return lambda v: lr * (g + momentum * v if nesterov else v)


def keras_sgd(memory, g, learning_rate, momentum=0, nesterov=False):
    m = -memory.get("v", 0) * momentum - learning_rate * g
    memory["v"] = -m
    return lambda v: -(momentum * -v - learning_rate * g) if nesterov else v
