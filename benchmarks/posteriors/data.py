"""Data for the ten posteriors: posteriordb's, or else simulated in the same sizes.

To use posteriordb's, set POSTERIORDB to a folder of files such as `kidiq.json`. Each holds that
posterior's data under posteriordb's names, at the top level or under the key "data".
"""

import json
import os
from pathlib import Path

import numpy as np

FOLDER = os.environ.get("POSTERIORDB")

# Rough guesses for the posteriors with poor local modes. Both libraries start from them.
STARTS = {
    "arma11": {"level": 0.0, "ar": 0.5, "ma": 0.0},
    "gauss_mix": {"lower": -1.0, "gap": 2.0},
    "hmm": {"lower": 3.0, "gap": 7.0},
    "lotka_volterra": {
        "rates": np.array([0.6, 0.03, 0.8, 0.03]),
        "start": np.array([30.0, 5.0]),
        "noise": np.array([0.4, 0.4]),
    },
}


def eight_schools(rng):
    sigma = rng.uniform(9, 18, 8)
    return {"sigma": sigma, "y": rng.normal(rng.normal(5, 4, 8), sigma)}


def kidiq(rng):
    iq = rng.normal(100, 15, 434)
    return {"mom_iq": iq, "kid_score": rng.normal(26 + 0.6 * iq, 18)}


def blr(rng):
    x = 100 * (rng.normal(size=(100, 5)) + 2 * rng.normal(size=(100, 1)))
    return {"X": x, "y": rng.normal(x.sum(1), 1)}


def ark(rng, length=200):
    y = [0.0] * 5
    while len(y) < length:
        y.append(rng.normal(np.dot([-0.3, 0, 0.1, 0.4, 0.7], y[-5:]), 0.15))
    return {"y": np.array(y)}


def arma11(rng):
    shocks, y = rng.normal(0, 0.17, 201), [0.0]
    for t in range(200):
        y.append(0.95 * y[-1] - 0.05 * shocks[t] + shocks[t + 1])
    return {"y": np.array(y[1:])}


def garch11(rng):
    variance, y = 0.25, []
    for _ in range(200):
        y.append(rng.normal(5, variance**0.5))
        variance = 1.5 + 0.55 * (y[-1] - 5) ** 2 + 0.3 * variance
    return {"y": np.array(y), "sigma1": 0.5}


def gauss_mix(rng):
    return {"y": rng.normal(np.where(rng.random(1000) < 0.6, -2.75, 2.75), 1)}


def hmm(rng):
    states = [0]
    while len(states) < 100:
        states.append(int(rng.random() < [0.33, 0.93][states[-1]]))
    return {"y": rng.normal(np.array([3.0, 9.0])[states], 1)}


def gp_poisson(rng):
    x = np.linspace(-10, 10, 11)
    return {"x": x, "k": rng.poisson(np.exp(3 - 1.5 * np.cos(x / 2.5)))}


def lotka_volterra(rng):
    logs = [np.log([34.0, 6.0])]
    for _ in range(20_000):
        prey, predators = np.exp(logs[-1])
        logs.append(logs[-1] + 1e-3 * np.array([0.55 - 0.028 * predators, 0.024 * prey - 0.8]))
    counts = rng.lognormal(np.array(logs[::1000]), 0.25)
    return {"y_init": counts[0], "y": counts[1:]}


SIMULATORS = {
    f.__name__: f
    for f in (
        *(eight_schools, kidiq, blr, ark, arma11),
        *(garch11, gauss_mix, hmm, gp_poisson, lotka_volterra),
    )
}
NAMES = list(SIMULATORS)


def simulate(name, seed=0):
    return _as_floats(SIMULATORS[name](np.random.default_rng(seed)))


def load(name):
    if not FOLDER:
        return simulate(name)
    record = json.loads(Path(FOLDER, f"{name}.json").read_text())
    return _as_floats({key: record.get("data", record)[key] for key in simulate(name)})


def _as_floats(data):
    return {key: np.asarray(value, float) for key, value in data.items()}
