"""wandb's parameters. Each is a function from a number in (0, 1) to a value, whatever the search method."""

import bisect
import itertools
import math
from statistics import NormalDist
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
lazy from scipy import special

EDGE = 1e-3  # keeps a normal distribution's inverse finite
MOST_TRIALS = 10_000
Distribution = Literal[
    "constant", "categorical", "categorical_w_probabilities", "int_uniform", "uniform", "q_uniform",
    "log_uniform", "q_log_uniform", "log_uniform_values", "q_log_uniform_values",
    "inv_log_uniform", "inv_log_uniform_values", "normal", "q_normal", "log_normal", "q_log_normal", "beta", "q_beta",
]  # fmt: skip


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Parameter(Strict):
    value: Any = None
    values: list[Any] | None = Field(None, min_length=1)
    probabilities: list[float] | None = None
    distribution: Distribution | None = None
    min: int | float | None = None
    max: int | float | None = None
    mu: float = 0.0
    sigma: float = Field(1.0, gt=0)
    q: int | float = Field(1, gt=0)
    a: float = Field(1.0, gt=0)
    b: float = Field(1.0, gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        shares = self.probabilities
        if shares is not None and (len(shares) != len(self.values or ()) or not any(shares) or min(shares) < 0):
            raise ValueError("needs one probability per value, none negative and not all 0")
        if self.choices:
            return self
        if "q" in self.model_fields_set and not self.kind.startswith("q_"):
            raise ValueError("has a `q`, so it needs a distribution such as q_uniform")
        if self.kind.endswith(("normal", "beta")):
            return self
        if "uniform" not in self.kind or self.min is None or self.max is None or self.min > self.max:
            raise ValueError("needs `value`, `values`, or a `min` below a `max`")
        if self.kind.endswith("_values") and self.min <= 0:
            raise ValueError("needs a `min` above 0")
        if self.kind.endswith("log_uniform") and max(-self.min, self.max) > 700:
            raise ValueError(f"has exponents as its bounds. For the values themselves, use {self.kind}_values")
        return self

    @property
    def kind(self) -> str:
        whole = isinstance(self.min, int) and isinstance(self.max, int)
        return self.distribution or ("int_uniform" if whole else "uniform")

    @property
    def choices(self) -> list[Any] | None:
        return [self.value] if "value" in self.model_fields_set else self.values

    def grid(self) -> list[Any] | None:
        if self.choices or self.kind not in ("int_uniform", "q_uniform"):
            return self.choices
        low, high = self.min or 0, self.max or 0
        # wandb's grid takes an int_uniform's `max`, and stops short of a q_uniform's.
        count = int(high - low) + 1 if self.kind == "int_uniform" else math.ceil(round((high - low) / self.q, 9))
        if count > MOST_TRIALS:
            raise ValueError(f"a grid may have {MOST_TRIALS:,} values, and {low} to {high} has {count:,}")
        return [_tidy(low + step * self.q) for step in range(count)]

    def index_at(self, unit: float) -> int:
        shares = list(itertools.accumulate(self.probabilities or [1.0] * len(self.choices or ())))
        return bisect.bisect(shares, unit * shares[-1])

    def at(self, unit: float) -> Any:
        if self.choices:
            return self.choices[self.index_at(unit)]
        if self.kind == "int_uniform":
            return int((self.min or 0) + math.floor(unit * ((self.max or 0) - (self.min or 0) + 1)))
        value = self._quantile(unit)
        if self.kind.startswith("q_"):
            return _tidy(round(value / self.q) * self.q)
        # Four digits keep names and commands short. A narrow range gets as many more as it needs.
        low, high = self._quantile(unit - EDGE / 2), self._quantile(unit + EDGE / 2)
        rounded = (float(f"{value:.{digits}g}") for digits in range(4, 17))
        return next((short for short in rounded if low <= short <= high), value)

    def _quantile(self, unit: float) -> float:
        low, high, kind = self.min or 0, self.max or 0, self.kind
        if kind.endswith("beta"):
            return float(special.betaincinv(self.a, self.b, unit))
        if kind.endswith("_values"):  # the inverse of a log-uniform value is log-uniform too
            low, high = math.log(low), math.log(high)
        elif kind == "inv_log_uniform":
            low, high = -high, -low
        value = NormalDist(self.mu, self.sigma).inv_cdf(unit) if "normal" in kind else low + unit * (high - low)
        return math.exp(value) if "log_" in kind else value


def _tidy(value: float) -> float:
    """0.3 rather than 0.30000000000000004."""
    return value if isinstance(value, int) else float(f"{value:.12g}")
