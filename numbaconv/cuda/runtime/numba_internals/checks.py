"""Put the instructions of `emulator/checks.py` into a user's functions, as Numba lowers them.

Only here is it still known which array is indexed along which axis, and how that was written.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite.ir import FunctionType, InlineAsm, IntType, VoidType
from numba.cuda import stubs, types
from numba.cuda.core import ir

from numbaconv.cuda.runtime.numba_internals import Lower, is_users, patched
from numbaconv.emulator import checks

Node: TypeAlias = Any  # of Numba's IR: a statement, an expression or a variable
NAMED: Any = *ir.global_types, *ir.freevar_types
CONSTANTS: Any = *ir.const_types, *NAMED
STORES: Any = *ir.setitem_types, *ir.staticsetitem_types
RAISES: Any = *ir.staticraise_types, *ir.dynamicraise_types
ATOMICS = set(vars(stubs.atomic).values()) - {stubs.atomic.compare_and_swap}
ALLOCATORS = stubs.local.array, stubs.shared.array


@contextmanager
def adding_checks() -> Iterator[None]:
    lower = Lower.lower_inst

    def lower_with_checks(lowering: Any, statement: Node) -> None:
        checker = Checker(lowering) if is_users(lowering.func_ir.func_id.func) else None
        if checker:
            checker.before(statement)
        lower(lowering, statement)
        if checker:
            checker.after(statement)

    with patched(Lower, lower_inst=lower_with_checks):
        yield


class Checker:
    def __init__(self, lowering: Any) -> None:
        self.lowering, self.builder, self.context = lowering, lowering.builder, lowering.context

    def before(self, statement: Node) -> None:
        value: Node = statement.value if isinstance(statement, ir.assign_types) else None
        if isinstance(statement, STORES):
            self._check_index("write", statement.target, _index_of(statement))
        elif isinstance(statement, RAISES):
            self._raise(statement.exc_class or RuntimeError, statement.exc_args or ())
        elif _operation(value) in ("getitem", "static_getitem"):
            self._check_index("read", value.value, _index_of(value))
        elif self._called(value) in ATOMICS and len(value.args) > 1:
            self._check_index("write", *value.args[:2])
        elif _operation(value) and self._type(statement.target) == types.float64:
            self._explain_float64(value)

    def after(self, statement: Node) -> None:
        """Numba happens to zero a local array once, and the compiler would rely on that."""
        if isinstance(statement, ir.assign_types) and self._called(statement.value) in ALLOCATORS:
            array = self._array(statement.target)
            address = self.builder.ptrtoint(array.data, IntType(64))
            size = self.builder.mul(array.nitems, array.itemsize)
            self._emit("new", {}, address, size, clobbers=["~{memory}"])

    def _check_index(self, verb: str, array: Node, index: Node | None) -> None:
        if index is None or not isinstance(kind := self._type(array), types.Array):
            return
        kinds, values = [self._type(index)], [self.lowering.loadvar(index.name)]
        written = [self._definition(index)]
        if isinstance(kinds[0], types.BaseTuple):
            kinds, items = [*kinds[0]], _items_of(written[0])
            values = [self.builder.extract_value(values[0], n) for n in range(len(kinds))]
            written = [*map(self._definition, items or [None] * len(kinds))]
        if not all(isinstance(each, types.Integer | types.SliceType) for each in kinds):
            return
        shape, axes = self._array(array).shape, []
        operands: list[Any] = []
        for axis in range(kind.ndim):
            size = self.builder.extract_value(shape, axis)
            if axis < len(kinds) and isinstance(kinds[axis], types.Integer):
                axes.append(checks.FROM_THE_END if _has_minus(written[axis]) else checks.COMPUTED)
                operands += (
                    self.context.cast(self.builder, values[axis], kinds[axis], types.intp),
                    size,
                )
            else:
                axes.append(checks.SLICE)
                operands += size, size
        size = self.context.get_abi_sizeof(self.context.get_data_type(kind.dtype))
        details = {"name": self._name(array), "verb": verb, "bytes": size, "given": len(kinds)}
        self._emit("index", details | {"axes": axes}, *operands)

    def _raise(self, kind: type, arguments: tuple) -> None:
        texts = [each for each in arguments if isinstance(each, str)]
        message = ": ".join([f"the kernel raises {kind.__name__}", *texts])
        self._emit("raise", {"exception": kind.__name__, "message": message})

    def _explain_float64(self, expression: Node) -> None:
        operands = [each for each in expression.list_vars() if _is_number(self._type(each))]
        others = [each for each in operands if self._type(each) != types.float32]
        if len(others) < len(operands):
            for name, kind in (cause for each in others for cause in self._causes(each, set())):
                self._emit("float64", {"name": name, "type": str(kind)})

    def _causes(self, variable: Node, seen: set[str]) -> Iterator[tuple[str, Any]]:
        """The literals, or else the names, from which a variable has its wide type."""
        seen.add(variable.name)
        kind = types.unliteral(self._type(variable))
        for source in self.lowering.func_ir._definitions[variable.name]:
            if isinstance(source, ir.const_types):
                yield repr(source.value), type(source.value).__name__ + "64"
            elif isinstance(source, NAMED):
                yield source.name, kind
            elif _is_copy(source) or (kind == types.float64 and _is_arithmetic(source)):
                parts = [source] if isinstance(source, ir.var_types) else source.list_vars()
                for part in (each for each in parts if each.name not in seen):
                    if self._type(part) != types.float32:
                        yield from self._causes(part, seen)
            elif not variable.is_temp:
                yield variable.unversioned_name, kind

    def _emit(self, kind: str, details: dict, *operands: Any, clobbers: Any = ()) -> None:
        self.lowering.debuginfo.mark_location(self.builder, self.lowering.loc.line)
        signature = FunctionType(VoidType(), [each.type for each in operands])
        text, constraints = checks.text_of(kind, details, len(operands)), ["l"] * len(operands)
        assembly = InlineAsm(signature, text, ",".join([*constraints, *clobbers]), side_effect=True)
        self.builder.call(assembly, operands)

    def _type(self, variable: Node) -> Any:
        return self.lowering.typeof(variable.name)

    def _array(self, variable: Node) -> Any:
        record = self.context.make_array(self._type(variable))
        return record(self.context, self.builder, self.lowering.loadvar(variable.name))

    def _called(self, value: Node) -> Any:
        return (
            getattr(self._type(value.func), "typing_key", None)
            if _operation(value) == "call"
            else None
        )

    def _definition(self, node: Node) -> Node:
        """What was assigned to a variable, if only one thing was."""
        while isinstance(node, ir.var_types):
            sources = self.lowering.func_ir._definitions[node.name]
            node = sources[0] if len(sources) == 1 else None
        return node

    def _name(self, array: Node) -> str:
        source = self._definition(array)
        if not array.is_temp:
            return array.unversioned_name
        if isinstance(source, NAMED):
            return source.name
        if _operation(source) == "getattr":
            return f"{self._name(source.value)}.{source.attr}"
        if _operation(source) in ("getitem", "static_getitem"):
            return f"{self._name(source.value)}[…]"
        return "array"


def _operation(node: Node) -> str | None:
    return node.op if isinstance(node, ir.expr_types) else None


def _index_of(access: Node) -> Node | None:
    return access.index if isinstance(access.index, ir.var_types) else access.index_var


def _items_of(node: Node) -> list[Node] | None:
    if isinstance(node, ir.const_types):
        return [*node.value]
    return node.items if _operation(node) == "build_tuple" else None


def _has_minus(node: Node) -> bool:
    """Whether an index is written as `-1` or `-k`, and so is meant to count from the end."""
    if isinstance(node, CONSTANTS):
        node = node.value
    return (
        node < 0
        if isinstance(node, int)
        else _operation(node) == "unary" and node.fn is operator.neg
    )


def _is_copy(node: Node) -> bool:
    return isinstance(node, ir.var_types) or _operation(node) == "phi"


def _is_arithmetic(node: Node) -> bool:
    return _operation(node) in ("binop", "inplace_binop", "unary")


def _is_number(kind: Any) -> bool:
    return isinstance(kind, types.Integer | types.Float)
