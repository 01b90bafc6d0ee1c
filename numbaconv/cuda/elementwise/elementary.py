"""The GPU's bodies for those primitives of formulas that CUDA's own library has."""

import math
from collections.abc import Callable

from numbaconv.core.formulas import primitives
from numbaconv.cuda.common.intrinsics import like
from numbaconv.cuda.runtime.aliases import Scalar
from numbaconv.cuda.runtime.compiler import INLINED, extending


def _body_of(primitive: Callable) -> Callable[[Callable], None]:
    def register(body: Callable) -> None:
        extending.overload(primitive, jit_options=INLINED, strict=False)(lambda *types: body)

    return register


@_body_of(primitives.clamp)
def _clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    x = like(x, low) if x < like(x, low) else x
    return like(x, high) if x > like(x, high) else x


@_body_of(primitives.exponential)
def _exponential(x: Scalar) -> Scalar:
    return math.exp(x)


@_body_of(primitives.exponential_minus_one)
def _exponential_minus_one(x: Scalar) -> Scalar:
    return math.expm1(x)


@_body_of(primitives.normal_cdf)
def _normal_cdf(x: Scalar) -> Scalar:
    return math.erfc(x * like(x, -(0.5**0.5))) * like(x, 0.5)
