"""Activations and their gradients, alone and after a residual sum."""

from numbaconv.core.formulas.primitives import Value, positive_part, where_positive


def relu(x: Value) -> tuple:
    return (positive_part(x),)


def add_relu(x: Value, addend: Value) -> tuple:
    return (positive_part(x + addend),)


def relu_gradient(dy: Value, gate: Value) -> tuple:
    return (where_positive(dy, gate),)


def add_relu_gradient(dy: Value, addend: Value, gate: Value) -> tuple:
    return (where_positive(dy + addend, gate),)


def tanh_gradient(dy: Value, y: Value) -> tuple:
    return (dy - dy * y * y,)
