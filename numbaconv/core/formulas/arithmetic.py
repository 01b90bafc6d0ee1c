"""Plain arithmetic, and a formula that measures how fast a device can do it."""

from numbaconv.core.formulas.primitives import Value

BUSY_ROUNDS = 400
BUSY_FLOPS = 2 * 12 * BUSY_ROUNDS


def identity(x: Value) -> tuple:
    return (x,)


def add(x: Value, addend: Value) -> tuple:
    return (x + addend,)


def subtract(x: Value, other: Value) -> tuple:
    return (x - other,)


def multiply(x: Value, factor: Value) -> tuple:
    return (x * factor,)


def divide(x: Value, divisor: Value) -> tuple:
    return (x / divisor,)


def keep_busy(x: Value) -> tuple:
    """Nothing but multiply-adds, in twelve chains so that none waits for another."""
    a, b, c = x + x, x * x, x - x
    d, e, f, g, h, i, j, k, m = a + x, b + x, a + a, b + b, a * a, b * b, a + b, a * b, a - b
    for _ in range(BUSY_ROUNDS):
        a, b, c, d, e, f = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x, f * x + x
        g, h, i, j, k, m = g * x + x, h * x + x, i * x + x, j * x + x, k * x + x, m * x + x
    return (a + b + c + d + e + f + g + h + i + j + k + m,)
