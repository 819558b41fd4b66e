"""The kernels of a program that XLA has scheduled for a GPU, read from its text."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.*\n)*?)\}$", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_SCRATCH = re.compile(r"\b[su]8\[\d+\]\S*\)$")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|condition)=%([\w.-]+)")
# They name memory, and launch nothing.
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency")


class Kernel(NamedTuple):
    """`bytes_moved` is the size of its operands and results, for one of its `launches`."""

    name: str
    operation: str
    source: str
    bytes_moved: int
    launches: int


def kernels_of(hlo: str) -> list[Kernel]:
    """Loops count by their trips, and caches earn no credit."""
    found = _COMPUTATION.findall(hlo)
    (entry,) = (name for is_entry, name, _ in found if is_entry)
    return list(_kernels_in(entry, {name: body for _, name, body in found}, 1))


def bytes_moved(kernels: list[Kernel]) -> int:
    return sum(kernel.bytes_moved * kernel.launches for kernel in kernels)


def launches(kernels: list[Kernel]) -> int:
    return sum(kernel.launches for kernel in kernels)


def _kernels_in(computation: str, bodies: Mapping[str, str], trips: int) -> Iterator[Kernel]:
    sizes: dict[str, int] = {}
    for name, shape, operation, operands, attributes in _INSTRUCTION.findall(bodies[computation]):
        # A library's call also yields its scratch space, which it seldom touches.
        sizes[name] = _size(_SCRATCH.sub("", shape) if operation == "custom-call" else shape)
        if operation in ("while", "call", "async-start"):
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', attributes)
            for called in _CALLED.findall(attributes):
                yield from _kernels_in(called, bodies, trips * (int(known[1]) if known else 1))
        elif operation not in _FREE and not operation.endswith("-done"):
            read = sum(sizes[operand] for operand in re.findall(r"%([\w.-]+)", operands))
            target = re.search(r'custom_call_target="(.*?)"', attributes)
            source = re.search(r'op_name="(.*?)"', attributes)
            yield Kernel(
                name,
                target[1] if target else operation,
                source[1] if source else "",
                read + sizes[name],
                trips,
            )


def _size(shape: str) -> int:
    arrays = _ARRAY.findall(shape)
    return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", axes))) for bits, axes in arrays) // 8
