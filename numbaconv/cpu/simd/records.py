"""Named tuples as kernels get them: by reference, and with arrays carved out of a workspace."""

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from numbaconv.cpu.runtime.numba_internals import define_attributes
from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.memory import INDEX, Memory


class Reference(types.Type):
    """The address of a named tuple. By value, every call would copy all of its fields."""

    def __init__(self, record: types.BaseNamedTuple) -> None:
        self.record = record
        super().__init__(f"Reference({record.instance_class.__name__})")

    @property
    def key(self) -> Type:
        return self.record

    def field_type(self, name: str) -> Type:
        return _as_passed(self.record[self.record.fields.index(name)])

    def emit_field(self, builder: Builder, address: Value, name: str) -> Value:
        field = cgutils.gep_inbounds(builder, address, 0, self.record.fields.index(name))
        return field if isinstance(self.field_type(name), Reference) else builder.load(field)


define_attributes(Reference, Reference.field_type, Reference.emit_field)


@register_model(Reference)
class ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Context, reference: Reference) -> None:
        pointee = manager.lookup(reference.record).get_value_type()
        super().__init__(manager, reference, pointee.as_pointer())


def _as_passed(kind: Type) -> Type:
    return Reference(kind) if isinstance(kind, types.BaseNamedTuple) else kind


@intrinsic
def by_reference(_: Context, value: Type) -> Definition:
    """A named tuple's `Reference`, valid until the calling function returns. Else the value."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        is_record = isinstance(signature.return_type, Reference)
        return cgutils.alloca_once_value(builder, args[0]) if is_record else args[0]

    return _as_passed(value)(value), codegen


@intrinsic
def carve(_: Context, record_type: Type, memory: Type, layout: Type) -> Definition:
    """A named tuple of flat arrays that lie in `memory`.

    `layout` has a row for each: its first byte, its length, and how many of its bytes to zero.
    """
    record = record_type.instance_type

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        raw = Memory(context, builder, memory, args[1])
        rows = Memory(context, builder, layout, args[2])
        fields = []
        for number, kind in enumerate(record):
            start, length, zeroed = (rows.scalar(INDEX(3 * number + at)) for at in range(3))
            array = context.make_array(kind)(context, builder)
            element = context.get_data_type(kind.dtype)
            data, itemsize = raw.pointer(start, element), INDEX(context.get_abi_sizeof(element))
            cgutils.memset(builder, data, zeroed, 0)
            sizes = {"shape": [length], "strides": [itemsize], "itemsize": itemsize}
            context.populate_array(array, data=data, meminfo=None, **sizes)
            fields.append(array._getvalue())
        return context.make_tuple(builder, record, fields)

    return record(record_type, memory, layout), codegen
