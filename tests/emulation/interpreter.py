"""Makes Triton's interpreter refuse any load or store outside the kernel's own tensors, and round
as a GPU does: by itself it cuts to bfloat16, multiplies that as integers, and ignores TF32. It also
makes it faster."""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

_spans, _patched, _addends = [], set(), {}


def _guarded(access, mask_at, first=0):
    def run(self, *arguments):
        pointers, *rest = arguments[first:]
        places = pointers.data[
            np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)
        ]
        inside = np.zeros(places.shape, bool)
        for low, high in _spans:
            inside |= (places >= low) & (places <= high)
        assert inside.all(), "out of bounds"
        return access(self, *arguments)

    return run


def _in_any_order(atomic):
    """A GPU's programs come in no fixed order, and only two addends commute exactly."""

    def run(self, operation, pointers, values, mask, *rest):
        before = atomic(self, operation, pointers, values, mask, *rest)
        if values.data.dtype == np.float32:
            adding = mask.data.astype(bool) & (values.data != 0)
            for place, held in zip(
                pointers.data[adding].tolist(), before.data[adding].tolist(), strict=True
            ):
                _addends[place] = _addends.get(place, held != 0) + 1
                assert _addends[place] <= 2, "a sum that depends on the order of its atomics"
        return before

    return run


def _floats(tile):
    if tile.dtype.scalar == tl.bfloat16:
        return (tile.data.astype(np.uint32) << 16).view(np.float32)
    return tile.data.astype(np.float32)


def _rounding(cast):
    def run(self, tile, to):
        if to.scalar == tl.bfloat16:
            nearest = torch.tensor(_floats(tile)).bfloat16().view(torch.uint16)
            return interpreter.TensorHandle(nearest.numpy(), tl.bfloat16)
        if tile.dtype.scalar == tl.bfloat16:
            tile = interpreter.TensorHandle(_floats(tile), tl.float32)
        return cast(self, tile, to)

    return run


def _tensor_core(self, a, b, total, precision, _):
    a, b = _floats(a), _floats(b)
    if precision.name == "TF32":  # which leaves half values as they are
        a, b = ((x.view(np.int32) & -0x2000).view(np.float32) for x in (a, b))
    return interpreter.TensorHandle(a @ b + total.data, tl.float32)


def _once_per_launch(patch):
    """The interpreter patches the language anew at each call of a helper, which takes it longer
    than the helper does."""

    def run(function):
        if function.__module__ not in _patched:
            _patched.add(function.__module__)
            return patch(function)

    return run


def _by_name(function):
    known = {}

    def run(dtype):
        if dtype.name not in known:
            known[dtype.name] = function(dtype)
        return known[dtype.name]

    return run


def _like(model, data):
    handle, made = object.__new__(interpreter.TensorHandle), object.__new__(tl.tensor)
    vars(handle).update(data=data, dtype=model.handle.dtype, attr={})
    vars(made).update(vars(model), handle=handle)
    return made


def _kind(operand):
    """None unless NumPy computes with it as Triton does."""
    if type(operand) is tl.tensor:
        name = operand.dtype.name
        is_plain = name in ("fp32", "int32", "int64", "int1") or operand.dtype.is_ptr()
        return (name, operand.handle.data.shape, operand.type.is_block()) if is_plain else None
    return (type(operand), operand) if type(operand) in (int, float) else None


def _checked_once(operation, compute, arity):
    """Triton takes twenty times as long to check an operation on a small tile as NumPy takes to do
    it. So it sees only the first call with those types, shapes and settings. `compute` gets that
    call's result, and then the operands."""
    models = {}

    def run(*arguments, **named):
        first = isinstance(arguments[0], TritonSemantic)
        operands, settings = arguments[first : first + arity], arguments[first + arity :]
        if None in (kinds := [*map(_kind, operands)]):
            return operation(*arguments, **named)
        arrays = [x.handle.data if type(x) is tl.tensor else x for x in operands]
        settings = [tuple(map(int, s)) for s in settings if hasattr(s, "__len__")]
        if (model := models.get(key := (*kinds, *settings))) is None:
            return models.setdefault(key, operation(*arguments, **named))
        found = compute(model, *arrays, *settings)
        return _like(model, found) if type(model) is tl.tensor else tuple(map(_like, model, found))

    return run


def _arithmetic(function):
    return lambda model, a, b: function(a, b, dtype=model.handle.data.dtype, casting="unsafe")


def _add(model, a, b):
    if model.dtype.is_ptr():
        pointers, offsets = (a, b) if getattr(a, "dtype", None) == np.uint64 else (b, a)
        a, b = pointers, np.multiply(offsets, model.dtype.element_ty.itemsize, dtype=np.int64)
    return _arithmetic(np.add)(model, a, b)


def _hasten():
    # Outside debug mode, Triton works out whether each integer sum overflows and drops the answer.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
    interpreter._patch_lang = _once_per_launch(interpreter._patch_lang)
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    for name, compute, arity in (
        ("add", _add, 2),
        ("sub", _arithmetic(np.subtract), 2),
        ("mul", _arithmetic(np.multiply), 2),
        ("and_", _arithmetic(np.bitwise_and), 2),
        ("less_than", lambda _, a, b: a < b, 2),
        ("greater_equal", lambda _, a, b: a >= b, 2),
        ("join", lambda _, *pair: np.stack(np.broadcast_arrays(*pair), -1), 2),
        ("split", lambda _, x: (x[..., 0], x[..., 1]), 1),
        ("reshape", lambda _, x, shape: x.reshape(shape), 1),
        ("permute", lambda _, x, axes: x.transpose(axes), 1),
    ):
        setattr(TritonSemantic, name, _checked_once(getattr(TritonSemantic, name), compute, arity))
    for name, compute, arity in (
        ("fma", lambda _, a, b, c: a * b + c, 3),
        ("exp2", lambda _, x: np.exp2(x), 1),
    ):
        whole = functools.partial(getattr(tl, name), _semantic=interpreter.interpreter_semantic)
        setattr(tl, name, _checked_once(whole, compute, arity))


def install():
    _hasten()
    builder, start = interpreter.InterpreterBuilder, interpreter.GridExecutor._init_args_hst

    def record(self, *arguments):
        copies = start(self, *arguments)
        _spans.clear()
        _patched.clear()
        _addends.clear()
        for t in filter(torch.is_tensor, tree_leaves(copies)):
            reach = sum(
                (size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)
            )
            _spans.append((t.data_ptr(), t.data_ptr() + reach * t.element_size()))
        return copies

    interpreter.GridExecutor._init_args_hst = record
    builder.create_masked_load = _guarded(builder.create_masked_load, 0)
    builder.create_masked_store = _guarded(builder.create_masked_store, 1)
    builder.create_atomic_rmw = _guarded(_in_any_order(builder.create_atomic_rmw), 1, first=1)
    builder.cast_impl = _rounding(builder.cast_impl)
    builder.create_dot = _tensor_core
