"""Operations that Numba has no syntax for, as portable LLVM IR. LLVM picks the instructions for each node's CPU.

Positions count elements of the array given. With NUMBA_BOUNDSCHECK=1 every access is checked, as Numba's own are.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR = 32  # bytes
PLACE_BITS = 8
HASH_SHIFT = 16
MINIMA = 32  # that stay in registers together
I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
WORDS = ir.VectorType(I64, VECTOR // 8)


class _Call:
    """The arguments of an intrinsic, in which an array is followed by a position in it."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.context, self.builder, self.types, self.arguments = context, builder, signature.args, arguments

    def pointer(self, first: int, kind: Any, checked: bool = True) -> Any:
        at = self.context.cast(self.builder, self.arguments[first + 1], self.types[first + 1], types.int64)
        return self.pointer_at(first, at, kind, checked)

    def pointer_at(self, first: int, at: Any, kind: Any, checked: bool = True) -> Any:
        context, builder = self.context, self.builder
        array = context.make_array(self.types[first])(context, builder, self.arguments[first])
        if checked and context.enable_boundscheck:
            elements = context.get_abi_sizeof(kind) * 8 // self.types[first].dtype.bitwidth
            for index in (at, builder.add(at, I64(elements - 1))):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
        return builder.bitcast(builder.gep(array.data, [at]), kind.as_pointer())

    def load(self, first: int, kind: Any) -> Any:
        return self.builder.load(self.pointer(first, kind), align=1)

    def load_four(self, first: int) -> list[Any]:
        """Adjoining vectors."""
        start = self.pointer(first, ir.ArrayType(WORDS, 4))
        return [self.builder.load(self.builder.gep(start, [I32(0), I32(number)]), align=1) for number in range(4)]

    def store(self, first: int, value: Any) -> None:
        self.builder.store(value, self.pointer(first, value.type), align=1)

    def spread(self, value: Any, kind: Any) -> Any:
        """A vector with the value in every lane."""
        first = self.builder.insert_element(kind(None), self.builder.trunc(value, kind.element), I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(I32, kind.count)(None))

    def is_zero(self, words: Any) -> Any:
        return self.builder.icmp_unsigned("==", self.llvm("llvm.vector.reduce.or.v4i64", I64, words), I64(0))

    def llvm(self, name: str, result: Any, *values: Any) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), values)


def _emits(signature: Any, body: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = body(_Call(context, builder, signature, arguments), builder)
        return context.get_dummy_value() if value is None else value

    return signature, generate


@intrinsic
def lanes(_: Any, array: Any) -> Any:
    """How many of an array's elements fill a vector: a constant, which `itemsize` is not."""
    return _emits(types.int64(array), lambda call, _: I64(VECTOR * 8 // array.dtype.bitwidth))


@intrinsic
def either(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, marked so that LLVM does not make it a branch, which would be foreseen badly."""

    def body(call: _Call, builder: Any) -> Any:
        chosen = builder.select(*call.arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return _emits(types.int64(types.boolean, types.int64, types.int64), body)


@intrinsic
def load_word(_: Any, array: Any, at: Any) -> Any:
    """Eight bytes, little-endian."""
    return _emits(types.uint64(array, at), lambda call, _: call.load(0, I64))


@intrinsic
def copy_bits(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """Copies a vector as it is, whatever the two types."""
    return _emits(types.none(target, to, source, at), lambda call, _: call.store(0, call.load(2, WORDS)))


@intrinsic
def copy_vector(_: Any, target: Any, to: Any, source: Any, at: Any) -> Any:
    """Copies a vector of the narrower of two unsigned types."""

    def body(call: _Call, builder: Any) -> None:
        bits, wanted = source.dtype.bitwidth, target.dtype.bitwidth
        count = VECTOR * 8 // min(bits, wanted)
        value, kind = call.load(2, ir.VectorType(ir.IntType(bits), count)), ir.VectorType(ir.IntType(wanted), count)
        call.store(0, (builder.zext if wanted > bits else builder.trunc)(value, kind))

    return _emits(types.none(target, to, source, at), body)


@intrinsic
def vectors_equal(_: Any, left: Any, left_at: Any, right: Any, right_at: Any) -> Any:
    def body(call: _Call, builder: Any) -> Any:
        return call.is_zero(builder.xor(call.load(0, WORDS), call.load(2, WORDS)))

    return _emits(types.boolean(left, left_at, right, right_at), body)


@intrinsic
def four_equal(_: Any, table: Any, places: Any, keys: Any, at: Any) -> Any:
    """Whether the table's vectors at a tuple of four places are four adjoining keys."""

    def body(call: _Call, builder: Any) -> Any:
        differences = WORDS(None)
        for place, key in zip(cgutils.unpack_tuple(builder, call.arguments[1]), call.load_four(2), strict=True):
            held = builder.load(call.pointer_at(0, place, WORDS), align=1)
            differences = builder.or_(differences, builder.xor(held, key))
        return call.is_zero(differences)

    return _emits(types.boolean(table, types.UniTuple(types.uint64, 4), keys, at), body)


@intrinsic
def store_key(_: Any, keys: Any, to: Any, text: Any, at: Any, masks: Any, mask_at: Any) -> Any:
    """Stores the vector `~text & mask`."""

    def body(call: _Call, builder: Any) -> None:
        call.store(0, builder.and_(builder.not_(call.load(2, WORDS)), call.load(4, WORDS)))

    return _emits(types.none(keys, to, text, at, masks, mask_at), body)


def _hash_terms(builder: Any, key: Any) -> Any:
    """Four words whose sum, without its lowest HASH_SHIFT bits, is a vector's hash."""
    halves = [builder.and_(key, WORDS([0xFFFFFFFF] * 4)), builder.lshr(key, WORDS([32] * 4))]
    factors = [[0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F], [0xD6E8FEB9, 0xA0761D65, 0xE7037ED1, 0x8EBC6AF1]]
    return builder.add(*(builder.mul(half, WORDS(row)) for half, row in zip(halves, factors, strict=True)))


@intrinsic
def key_hash(_: Any, keys: Any, at: Any) -> Any:
    """Of a vector. It is good from bit 4 to 30. Zeros give zero."""

    def body(call: _Call, builder: Any) -> Any:
        total = call.llvm("llvm.vector.reduce.add.v4i64", I64, _hash_terms(builder, call.load(0, WORDS)))
        return builder.lshr(total, I64(HASH_SHIFT))

    return _emits(types.uint64(keys, at), body)


@intrinsic
def store_four_hashes(_: Any, hashes: Any, to: Any, keys: Any, at: Any, mask: Any) -> Any:
    """Stores `key_hash & mask` for each of four adjoining vectors, whose terms are summed side by side."""

    def body(call: _Call, builder: Any) -> None:
        def sums(left: Any, right: Any, *orders: list[int]) -> Any:
            return builder.add(*(builder.shuffle_vector(left, right, ir.VectorType(I32, 4)(one)) for one in orders))

        a, b, c, d = (_hash_terms(builder, key) for key in call.load_four(2))
        abab, cdcd = (sums(left, right, [0, 4, 2, 6], [1, 5, 3, 7]) for left, right in ((a, b), (c, d)))
        abcd = builder.lshr(sums(abab, cdcd, [0, 1, 6, 7], [2, 3, 4, 5]), WORDS([HASH_SHIFT] * 4))
        call.store(0, builder.and_(abcd, call.spread(call.arguments[4], WORDS)))

    return _emits(types.none(hashes, to, keys, at, types.uint64), body)


@intrinsic
def high_bits(_: Any, array: Any, at: Any) -> Any:
    """The top bit of each byte of a vector."""

    def body(call: _Call, builder: Any) -> Any:
        vector = call.load(0, ir.VectorType(I8, VECTOR))
        return builder.zext(builder.bitcast(builder.icmp_signed("<", vector, vector.type(None)), I32), I64)

    return _emits(types.uint64(array, at), body)


@intrinsic
def equal_bits(_: Any, array: Any, at: Any, byte: Any) -> Any:
    """A bit for each byte of a vector that is `byte`."""

    def body(call: _Call, builder: Any) -> Any:
        kind = ir.VectorType(I8, VECTOR)
        wanted = call.spread(call.arguments[2], kind)
        return builder.zext(builder.bitcast(builder.icmp_unsigned("==", call.load(0, kind), wanted), I32), I64)

    return _emits(types.uint64(array, at, types.int64), body)


@intrinsic
def letter_bits(_: Any, array: Any, at: Any) -> Any:
    """A bit for each byte of a vector that is an ASCII letter."""

    def body(call: _Call, builder: Any) -> Any:
        kind = ir.VectorType(I8, VECTOR)
        places = builder.sub(builder.or_(call.load(0, kind), kind([0x20] * VECTOR)), kind([ord("a")] * VECTOR))
        return builder.zext(builder.bitcast(builder.icmp_unsigned("<", places, kind([26] * VECTOR)), I32), I64)

    return _emits(types.uint64(array, at), body)


@intrinsic
def store_sums(_: Any, target: Any, to: Any, source: Any, at: Any, addend: Any) -> Any:
    """Stores eight bytes as uint32 values, each with `addend` added."""

    def body(call: _Call, builder: Any) -> None:
        kind = ir.VectorType(I32, 8)
        values = builder.zext(call.load(2, ir.VectorType(I8, 8)), kind)
        call.store(0, builder.add(values, call.spread(call.arguments[4], kind)))

    return _emits(types.none(target, to, source, at, types.int64), body)


@intrinsic
def least_of_16(_: Any, array: Any, at: Any) -> Any:
    """The least of sixteen uint32 values."""

    def body(call: _Call, builder: Any) -> Any:
        return builder.zext(call.llvm("llvm.vector.reduce.umin.v16i32", I32, call.load(0, ir.VectorType(I32, 16))), I64)

    return _emits(types.int64(array, at), body)


@intrinsic
def least_with_place(_: Any, array: Any, at: Any, count: Any) -> Any:
    """The least `value << PLACE_BITS | place` of the first `count` of 32 uint32 values, which are all read."""

    def body(call: _Call, builder: Any) -> Any:
        kind = ir.VectorType(I32, 32)
        places = kind(list(range(32)))
        wanted = builder.icmp_signed("<", places, call.spread(call.arguments[2], kind))
        keys = builder.or_(builder.shl(call.load(0, kind), kind([PLACE_BITS] * 32)), places)
        keys = builder.select(wanted, keys, kind([2**31 - 1] * 32))
        return builder.zext(call.llvm("llvm.vector.reduce.umin.v32i32", I32, keys), I64)

    return _emits(types.int64(array, at, types.int64), body)


@intrinsic
def least_hashes(
    _: Any, minima: Any, a: Any, factors: Any, b: Any, offsets: Any, c: Any, values: Any, first: Any, count: Any
) -> Any:
    """For each of MINIMA factors and offsets, stores the least 32-bit `value * factor + offset` of some values."""

    def body(call: _Call, builder: Any) -> None:
        kind = ir.VectorType(I32, MINIMA)
        factor, offset, start = call.load(2, kind), call.load(4, kind), call.pointer(6, I64, checked=False)
        least = cgutils.alloca_once_value(builder, kind([-1] * MINIMA))
        with cgutils.for_range(builder, call.arguments[8]) as loop:
            value = call.spread(builder.load(builder.gep(start, [loop.index])), kind)
            hashes = builder.add(builder.mul(value, factor), offset)
            builder.store(call.llvm(f"llvm.umin.v{MINIMA}i32", kind, hashes, builder.load(least)), least)
        call.store(0, builder.load(least))

    return _emits(types.none(minima, a, factors, b, offsets, c, values, first, types.int64), body)


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Starts loading a cache line. It cannot fault."""

    def body(call: _Call, _: Any) -> None:
        call.llvm("llvm.prefetch.p0", ir.VoidType(), call.pointer(0, I8, checked=False), I32(0), I32(3), I32(1))

    return _emits(types.none(array, at), body)


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    return _emits(types.int64(types.uint64), lambda call, builder: builder.cttz(call.arguments[0], I1(0)))


@intrinsic
def bit_count(_: Any, word: Any) -> Any:
    return _emits(types.int64(types.uint64), lambda call, builder: builder.ctpop(call.arguments[0]))


@intrinsic
def load_from(_: Any, address: Any, at: Any, like: Any) -> Any:
    """An element of the array that starts at an address, and has the type of another. No bounds are checked."""

    def body(call: _Call, builder: Any) -> Any:
        start = builder.inttoptr(call.arguments[0], ir.IntType(like.dtype.bitwidth).as_pointer())
        return builder.load(builder.gep(start, [call.arguments[1]]), align=1)

    return _emits(like.dtype(types.int64, types.int64, like), body)
