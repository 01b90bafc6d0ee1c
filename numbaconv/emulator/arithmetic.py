"""The instructions that only compute, as functions of NumPy arrays."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from numbaconv.emulator.lanes import Lanes
from numbaconv.emulator.rounding import (
    DIRECTIONS,
    flushing,
    from_bfloat16,
    fused_multiply_add,
    to_bfloat16,
    toward,
)

TYPES = {
    "pred": np.dtype(bool),
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{
        f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
        for letter, kind in (("b", "u"), ("u", "u"), ("s", "i"))
        for size in (1, 2, 4, 8)
    },
}
PREDICATE, U32 = TYPES["pred"], TYPES["u32"]


class Operation(NamedTuple):
    function: Callable[..., Lanes]
    operand_types: list[np.dtype]


def _wider(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _multiply_wide(left: Lanes, right: Lanes) -> Lanes:
    return np.multiply(left, right, dtype=_wider(left.dtype))


def _multiply_high(left: Lanes, right: Lanes) -> Lanes:
    if left.itemsize < 8:
        return (_multiply_wide(left, right) >> 8 * left.itemsize).astype(left.dtype)
    return (left.astype(object) * right.astype(object) >> 64).astype(left.dtype)


def _divide(left: Lanes, right: Lanes) -> Lanes:
    """Integers round toward zero."""
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _shift(function: np.ufunc, value: Lanes, count: Lanes) -> Lanes:
    """NumPy, like PTX, shifts every bit out when the count is the width."""
    return function(value, np.minimum(count, 8 * value.itemsize).astype(value.dtype))


def _extract_field(value: Lanes, start: Lanes, length: Lanes) -> Lanes:
    width, start, length = 8 * value.itemsize, start & 0xFF, length & 0xFF
    at_top = _shift(np.left_shift, value, width - np.minimum(start + length, width))
    distance = np.maximum(width - length.astype(np.int64), np.minimum(start, width))
    return np.where(length > 0, _shift(np.right_shift, at_top, distance), 0)


def _insert_field(field: Lanes, value: Lanes, start: Lanes, length: Lanes) -> Lanes:
    ones = ~_shift(np.left_shift, ~np.zeros(1, value.dtype), length & 0xFF)
    mask = _shift(np.left_shift, ones, start & 0xFF)
    return value & ~mask | _shift(np.left_shift, field, start & 0xFF) & mask


def _bit_by_bit(value: Lanes) -> Lanes:
    """As `[lane, bit]`, the lowest bit first."""
    as_bytes = np.ascontiguousarray(value).view(np.uint8).reshape(len(value), -1)
    return np.unpackbits(as_bytes, axis=1, bitorder="little")


def _leading_zeros(value: Lanes) -> Lanes:
    return (_bit_by_bit(value)[:, ::-1].cumsum(axis=1) == 0).sum(axis=1, dtype=U32)


def _reverse_bits(value: Lanes) -> Lanes:
    return np.packbits(_bit_by_bit(value), axis=1)[:, ::-1].copy().view(value.dtype)[:, 0]


def _funnel(is_left: bool, low: Lanes, high: Lanes, count: Lanes) -> Lanes:
    both = high.astype(np.uint64) << 32 | low
    return (both << (count & 31) >> 32 if is_left else both >> (count & 31)).astype(U32)


def _permute_bytes(low: Lanes, high: Lanes, choices: Lanes) -> Lanes:
    both, result = high.astype(np.uint64) << 32 | low, np.zeros(1, np.uint64)
    for place in range(4):
        choice = choices >> 4 * place
        byte = both >> 8 * (choice & 7) & 0xFF
        result = result | np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result.astype(U32)


def _select(if_true: Lanes, if_false: Lanes, choice: Lanes) -> Lanes:
    return np.where(choice, if_true, if_false)


def _round_to_tf32(bits: Lanes) -> Lanes:
    """To ten bits of mantissa: to nearest, ties away from zero."""
    return np.where(np.isnan(bits.view("f4")), 0x7FFFE000, bits + 0x1000 & 0xFFFFE000).astype(U32)


def _convert(target: np.dtype, rounding: Callable | None, value: Lanes) -> Lanes:
    value = rounding(value) if rounding else value
    if value.dtype.kind != "f" or target.kind == "f":
        return value.astype(target)
    limits = np.iinfo(target)  # a float saturates
    # As the PTX manual has it, a NaN gives the top bit alone if either type has 64, and else zero.
    top_bit = (limits.min or limits.max // 2 + 1) * (8 in (value.itemsize, target.itemsize))
    whole = np.nan_to_num(value.astype(np.float64), nan=top_bit).clip(limits.min, limits.max)
    return np.where(whole >= limits.max, target.type(limits.max), whole.astype(target))


# An operand's type is the instruction's (t), twice as wide (w), u32 (u) or a predicate (p).
FUNCTIONS: dict[str, tuple[str, Callable[..., Lanes]]] = {
    "mov": ("t", lambda value: value),
    "add": ("tt", np.add),
    "sub": ("tt", np.subtract),
    "mul": ("tt", np.multiply),
    "mul.lo": ("tt", np.multiply),
    "mul.hi": ("tt", _multiply_high),
    "mul.wide": ("tt", _multiply_wide),
    "mad.lo": ("ttt", lambda left, right, addend: left * right + addend),
    "mad.hi": ("ttt", lambda left, right, addend: _multiply_high(left, right) + addend),
    "mad.wide": ("ttw", lambda left, right, addend: _multiply_wide(left, right) + addend),
    "fma": ("ttt", fused_multiply_add),
    "div": ("tt", _divide),
    "rem": ("tt", np.fmod),
    "rcp": ("t", np.reciprocal),
    "sqrt": ("t", np.sqrt),
    "rsqrt": ("t", lambda value: 1 / np.sqrt(value)),
    "ex2": ("t", np.exp2),
    "lg2": ("t", np.log2),
    "sin": ("t", np.sin),
    "cos": ("t", np.cos),
    "tanh": ("t", np.tanh),
    "copysign": ("tt", lambda sign, value: np.copysign(value, sign)),
    "neg": ("t", np.negative),
    "abs": ("t", np.absolute),
    "sad": ("ttt", lambda left, right, base: base + np.fmax(left, right) - np.fmin(left, right)),
    "min": ("tt", np.fmin),
    "max": ("tt", np.fmax),
    "min.NaN": ("tt", np.minimum),
    "max.NaN": ("tt", np.maximum),
    "and": ("tt", np.bitwise_and),
    "or": ("tt", np.bitwise_or),
    "xor": ("tt", np.bitwise_xor),
    "not": ("t", np.invert),
    "shl": ("tu", partial(_shift, np.left_shift)),
    "shr": ("tu", partial(_shift, np.right_shift)),
    "bfe": ("tuu", _extract_field),
    "bfi": ("ttuu", _insert_field),
    "shf.l.wrap": ("ttu", partial(_funnel, True)),
    "shf.r.wrap": ("ttu", partial(_funnel, False)),
    "prmt": ("ttt", _permute_bytes),
    "popc": ("t", lambda value: np.bitwise_count(value).astype(U32)),
    "clz": ("t", _leading_zeros),
    "bfind.shiftamt": ("t", lambda value: np.where(value, _leading_zeros(value), ~U32.type(0))),
    "brev": ("t", _reverse_bits),
    "cvt.sat": ("t", lambda value: np.nan_to_num(value).clip(0, 1)),
    "selp": ("ttp", _select),
    "setp.eq": ("tt", np.equal),
    "setp.ne": ("tt", lambda left, right: (left < right) | (left > right)),
    "setp.lt": ("tt", np.less),
    "setp.le": ("tt", np.less_equal),
    "setp.gt": ("tt", np.greater),
    "setp.ge": ("tt", np.greater_equal),
    # These are also true if either side is a NaN.
    "setp.equ": ("tt", lambda left, right: ~((left < right) | (left > right))),
    "setp.neu": ("tt", np.not_equal),
    "setp.ltu": ("tt", lambda left, right: ~(left >= right)),
    "setp.leu": ("tt", lambda left, right: ~(left > right)),
    "setp.gtu": ("tt", lambda left, right: ~(left <= right)),
    "setp.geu": ("tt", lambda left, right: ~(left < right)),
    "setp.nan": ("tt", lambda left, right: np.isnan(left) | np.isnan(right)),
    "setp.num": ("tt", lambda left, right: ~(np.isnan(left) | np.isnan(right))),
}
ROUNDINGS = {"": None, "rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
# NumPy already rounds to nearest, and the emulator is accurate where PTX allows approximation.
IGNORED_MODIFIERS = "rn", "approx", "full"


CLAMPS = {"sat": FUNCTIONS["cvt.sat"][1], "relu": lambda value: np.maximum(value, 0)}


def _short_float_operation(name: str, modifiers: list[str]) -> Operation | None:
    """What only float16 and bfloat16 use: a comparison that gives 1.0, a clamp, bfloat16 itself."""
    kinds = [each for each in modifiers if each in (*TYPES, "bf16")]
    if not {*kinds} & {"f16", "bf16"}:
        return None
    takes_bfloat16 = kinds[-1] == "bf16"
    clamps = [CLAMPS[each] for each in modifiers if each in CLAMPS]
    rest = ["f64" if each == "bf16" else each for each in modifiers if each not in CLAMPS]
    if name == "set":
        name, rest = "setp", [*rest[:-2], rest[-1]]
    if (plain := find_operation(name, rest)) is None:
        return None

    def run(*operands: Lanes) -> Lanes:
        if takes_bfloat16:
            operands = tuple(from_bfloat16(each).astype(np.float64) for each in operands)
        value = plain.function(*operands)
        for clamp in clamps:
            value = clamp(value)
        if len(kinds) == 1 and value.dtype == PREDICATE:
            return value
        if value.dtype == PREDICATE and kinds[0][0] in "us":  # an integer has all its bits set
            return -value.astype(TYPES[kinds[0]])
        return to_bfloat16(value) if kinds[0] == "bf16" else value.astype(TYPES[kinds[0]])

    return Operation(run, [TYPES["b16"] if takes_bfloat16 else x for x in plain.operand_types])


def find_operation(name: str, modifiers: list[str]) -> Operation | None:
    """`None` unless every modifier is understood."""
    if name == "set" or "bf16" in modifiers or (name != "cvt" and {*modifiers} & {*CLAMPS}):
        return _short_float_operation(name, modifiers)
    special = next((each for each in modifiers if each == "ftz" or each in DIRECTIONS), None)
    if special:
        plain = find_operation(name, [each for each in modifiers if each != special])
        if plain and special == "ftz":
            return plain._replace(function=partial(flushing, plain.function))
        if plain and name != "cvt" and modifiers[-1] == "f32":
            return plain._replace(function=partial(toward, DIRECTIONS[special], plain.function))
        return None
    if [name, *modifiers] == ["cvt", "sat", "f32", "f32"]:
        modifiers = modifiers[:-1]
    if [name, *modifiers] == ["cvt", "rna", "tf32", "f32"]:
        return Operation(_round_to_tf32, [U32])
    types = [TYPES[modifier] for modifier in modifiers if modifier in TYPES]
    rest = [modifier for modifier in modifiers if modifier not in (*TYPES, *IGNORED_MODIFIERS)]
    if name == "cvt" and len(types) == 2 and "".join(rest) in ROUNDINGS:
        return Operation(partial(_convert, types[0], ROUNDINGS["".join(rest)]), types[1:])
    if name == "cvta":  # every state space has addresses of its own, so all are generic
        name, rest = "mov", []
    if len(types) != 1 or (entry := FUNCTIONS.get(".".join([name, *rest]))) is None:
        return None
    letters, function = entry
    known = {"t": types[0], "u": U32, "p": PREDICATE}
    return Operation(
        function, [known[each] if each in known else _wider(types[0]) for each in letters]
    )
