"""`numpy.random` and the methods of its `Generator`. NumPy draws the numbers, so a seed gives the same ones."""

from __future__ import annotations

import numpy as np

from opscript.ops.builtin.numpy._declaring import Does, left_to_numpy

_EITHER = " -> Union(ndarray, Scalar)"  # one draw is Python's number, unless a parameter is an array

# The parameters that come before `size`, for the distributions that the module and its generators have in common.
_DISTRIBUTIONS = {
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), "loc=0.0, scale=1.0, "),
    **dict.fromkeys(("exponential", "rayleigh"), "scale=1.0, "),
    **dict.fromkeys(("chisquare", "standard_t"), "df, "),
    **dict.fromkeys(("pareto", "weibull", "power", "zipf"), "a, "),
    **dict.fromkeys(("binomial", "negative_binomial"), "n, p, "),
    **{"uniform": "low=0.0, high=1.0, ", "lognormal": "mean=0.0, sigma=1.0, ", "poisson": "lam=1.0, "},
    **{"beta": "a, b, ", "gamma": "shape, scale=1.0, ", "geometric": "p, ", "triangular": "left, mode, right, "},
    **{"vonmises": "mu, kappa, ", "standard_cauchy": "", "standard_exponential": "", "standard_gamma": "shape, "},
}
_OF_VECTORS = {"multivariate_normal": "mean, cov, ", "multinomial": "n, pvals, ", "dirichlet": "alpha, "}


def _declare(head: str, parameters: str, options: str = "", single: str = _EITHER) -> None:
    """`head` ends with the opening parenthesis, and the generator if there is one."""
    path, _, first = head.partition("(")
    one, many = (
        f"{path}:one({first}{parameters}None size=None{options}){single}",
        f"{head}{parameters}size=None{options})",
    )
    left_to_numpy(one, many, does=Does.DRAW)


for _owner in ("random.{}(", "Generator.{}(Generator self, "):
    for _name, _parameters in _DISTRIBUTIONS.items():
        _declare(_owner.format(_name), _parameters)
    for _name, _parameters in _OF_VECTORS.items():
        left_to_numpy(f"{_owner.format(_name)}{_parameters}size=None)", does=Does.DRAW)

for _name in ("random", "standard_normal"):
    _declare(f"Generator.{_name}(Generator self, ", "", ", dtype=None", " -> float")
for _name in ("random", "random_sample", "standard_normal"):
    _declare(f"random.{_name}(", "", "", " -> float")
_declare("random.randint(", "low, high=None, ", ", dtype=None")
left_to_numpy(
    "Generator.integers(Generator self, low, high=None, size=None, dtype=None, endpoint=False)",
    "Generator.choice(Generator self, a, size=None, replace=True, p=None, axis=0, shuffle=True)" + _EITHER,
    "Generator.permutation(Generator self, x, axis=0)",
    "Generator.permuted(Generator self, x, *, axis=None)",
    "Generator.shuffle(Generator self, ndarray(a!) x, axis=0) -> ()",
    "random.choice(a, size=None, replace=True, p=None)" + _EITHER,
    "random.permutation(x)",
    "random.shuffle(ndarray(a!) x) -> ()",
    "random.seed(seed=None) -> ()",
    "random.default_rng(seed=None) -> Generator",
    does=Does.DRAW,
)
for _name in ("rand", "randn"):
    left_to_numpy(
        f"random.{_name}:one(() starred) -> float",
        f"random.{_name}(starred)",
        does=Does.DRAW,
        kernel=lambda sizes, name=_name: getattr(np.random, name)(*sizes),
    )
