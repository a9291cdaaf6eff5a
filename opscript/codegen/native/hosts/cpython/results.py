"""Boxing what a call returns."""

from __future__ import annotations

from opscript.codegen.native import llvm
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.hosts.cpython import api as py
from opscript.codegen.native.llvm import Val, i32, i64
from opscript.codegen.native.plan import ArrayResult, ListResult, ObjectResult, Result, SequenceResult, dense_strides
from opscript.ir import Value
from opscript.types import sizes


class Boxer:
    """For one `return`. What it gives twice is one object."""

    def __init__(self, frame: Frame, objects: py.Objects) -> None:
        self.f, self.frame, self.objects = frame.f, frame, objects
        self._boxed: dict[ArrayResult | ListResult | Value, Val] = {}

    def box(self, value: Result) -> Val:
        """A borrowed reference."""
        objects = self.objects
        if isinstance(value, Expr) and value.dtype.kind == "c":
            return objects.own(
                self.f.call("ptr", "PyComplex_FromDoubles", *map(self.frame.emitter().value, value.args))
            )
        if isinstance(value, Expr):
            return objects.own(objects.number(self.frame.emitter().value(value)))
        if isinstance(value, SequenceResult):
            if value.identity in self._boxed:
                return self._boxed[value.identity]
            made = objects.sequence(value.cls, [self.box(item) for item in value.items])
            return made if value.identity is None else self._boxed.setdefault(value.identity, made)
        if isinstance(value, ArrayResult | ListResult):
            if value not in self._boxed:
                self._boxed[value] = self._box_array(value) if isinstance(value, ArrayResult) else self._box_list(value)
            is_scalar = isinstance(value, ArrayResult) and value.is_scalar
            return self._as_scalar(self._boxed[value]) if is_scalar else self._boxed[value]
        assert isinstance(value, ObjectResult)
        return objects.constant(value.value)

    def _as_scalar(self, array: Val) -> Val:
        return self.objects.own(self.f.call("ptr", "PyObject_GetItem", array, self.objects.constant(())))

    def _box_array(self, view: ArrayResult) -> Val:
        f, emitter, (storage, shape, strides, offset, *_) = self.f, self.frame.emitter(), view
        owner = self.objects.array_of(storage)
        if view.is_whole and not view.is_new_view:
            return owner
        owner = self.objects.struct(owner)
        strides = tuple(dense if size == 1 else step for size, step, dense in zip(shape, strides, dense_strides(shape)))
        steps = [emitter.size(stride * storage.dtype.itemsize) for stride in strides]
        data = f.offset(self.frame.pointer(storage), emitter.size(offset * storage.dtype.itemsize))
        flags = f.binary("and", f.load("i32", owner, py.ARRAY_FLAGS), py.WRITEABLE)
        array = self.objects.own(
            self.objects.new_array(storage.dtype, list(map(emitter.size, shape)), steps, data, flags)
        )
        status = f.call("i32", "PyArray_SetBaseObject", self.objects.struct(array), self.objects.retain(owner))
        f.jump_if(f.compare("slt", status, i32(0)), self.objects.error)
        return array

    def _box_list(self, items: ListResult) -> Val:
        f, objects, emitter, storage = self.f, self.objects, self.frame.emitter(), items.storage
        count, element = emitter.size(items.length), llvm.memory_type(storage.dtype)
        made = objects.own(f.call("ptr", "PyList_New", count))
        with f.count(i64(0), count) as index:
            if items.item_shape is None:
                number = f.load(element, f.offset(self.frame.pointer(storage), index, element))
                item = objects.own(objects.number(f.convert("trunc", number, llvm.register_type(storage.dtype))))
            else:
                item = objects.own(objects.new_array(storage.dtype, list(map(emitter.size, items.item_shape)), None))
                size = emitter.size(sizes.product(items.item_shape) * storage.dtype.itemsize)
                source = f.offset(self.frame.pointer(storage), f.binary("mul", index, size))
                objects.fill(item, source, size)
                item = self._as_scalar(item) if items.holds_scalars else item
            f.call("i32", "PyList_SetItem", made, index, objects.retain(item))
        return made
