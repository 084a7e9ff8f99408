"""What a function's bytecode can reach: its globals, free variables, imports and attributes."""

import dis
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Literal, NamedTuple

from hotplate.digests import digest

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME"}
_LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "STORE_FAST_LOAD_FAST")
OWN_CLASS = "<class>"  # among the borrowed attributes, where an instance's class may be called
IN_PLACE = "<write>"  # likewise, where a tensor may be written in place
_METADATA = {"dtype", "device", "shape", "ndim"}
# Any other special attribute, such as `__globals__`, leads around the scan.
_PLAIN_DUNDERS = {*vars(operator), "__call__", "__class__", "__init__", "__post_init__"}
_PLAIN_DUNDERS |= {"__qualname__", "__module__", "__version__", "__len__", "__iter__"}
_PLAIN_DUNDERS -= {"__builtins__", "__spec__", "__loader__"}
# A trace raises these where real tensors raise nothing.
_TRACING_ERRORS = {"BaseException", "Exception", "RuntimeError", "TypeError"}


class OuterName(NamedTuple):
    """A name from outside a function, and the attributes that are taken from it at once."""

    scope: Literal["global", "free", "import"]
    name: str
    attributes: tuple[str, ...]


class BytecodeUses(NamedTuple):
    """All through which a function, with those inside it, can reach or change other objects."""

    references: tuple[OuterName, ...]
    borrowed: frozenset[str]  # attributes of something other than `self`
    stored: frozenset[str]  # attributes that it sets or deletes
    obstacle: str  # why the above may not be all


@functools.lru_cache(maxsize=16384)
def summary(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """Return a digest of `code`, and every name that it or a function inside could look up."""
    names, constants = list(code.co_names), []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner, inner_names = summary(constant)
            constants.append(inner)
            names += inner_names
        elif isinstance(constant, frozenset):  # its order differs between processes
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
            names += [constant] if isinstance(constant, str) and constant.isidentifier() else []
    return digest(code.co_code, code.co_names, constants), tuple(dict.fromkeys(names))


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType) -> BytecodeUses:
    """Disassemble `code`. This is too slow for whole libraries, which `summary` serves."""
    bodies = list(_bodies(code))
    references, borrowed, stored = [], set(), set()
    # zero-argument `super` has `__class__`, and the class is scanned as that of its instance.
    outside = [(n, OuterName("free", n, ())) for n in code.co_freevars if n != "__class__"]
    special = (n for n in summary(code)[1] if n[:2] == n[-2:] == "__" and n not in _PLAIN_DUNDERS)
    obstacle = next((f"uses {name}" for name in special), "")
    for body in bodies:
        if _catches_tracing_errors(body):
            obstacle = "uses a broad except"
        for variable, reference in _imports(body):
            outside.append((variable, reference))
            obstacle = obstacle if variable else f"imports {reference.name} in an unusual way"
    for body in bodies:
        for index, each in enumerate(body):
            attributes = _attributes_after(body, index)
            if not attributes and _gives_a_class(body, index):
                borrowed.add(OWN_CLASS)
            if _may_write(each):
                borrowed.add(IN_PLACE)
            if each.opname in _GLOBAL_LOADS:
                references.append(OuterName("global", each.argval, attributes))
            elif each.opname.startswith(_LOCAL_LOADS):
                # From Python 3.13 on, one instruction may load two variables.
                *others, last = [each.argval] if isinstance(each.argval, str) else each.argval
                references += [r for variable, r in outside if variable in others]
                references += [
                    r._replace(attributes=r.attributes + attributes)
                    for variable, r in outside
                    if variable == last
                ]
            elif each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                obstacle = f"sets the global {each.argval}"
            elif each.opname in ("STORE_ATTR", "DELETE_ATTR"):
                stored.add(each.argval)
            elif each.opname in ("LOAD_CONST", "RETURN_CONST") and isinstance(each.argval, str):
                borrowed.add(each.argval)  # it may go to `getattr`
            elif each.opname in _ATTRIBUTE_LOADS and not _follows_self(body, index):
                borrowed |= set() if _METADATA & set(attributes[:1]) else {each.argval}
    return BytecodeUses(
        tuple(dict.fromkeys(references)), frozenset(borrowed), frozenset(stored), obstacle
    )


def _bodies(code: CodeType) -> Iterator[list[dis.Instruction]]:
    yield [i for i in dis.get_instructions(code) if i.opname not in ("EXTENDED_ARG", "PRECALL")]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bodies(constant)


def _catches_tracing_errors(body: Sequence[dis.Instruction]) -> bool:
    clauses = set()  # where each `except` begins: first in its handler, or where a mismatch jumps
    for index, each in enumerate(body):
        if each.opname == "PUSH_EXC_INFO":
            clauses.add(body[index + 1].offset)
        elif each.opname == "CHECK_EXC_MATCH":
            clauses.add(body[index + 1].argval)
            loads = itertools.takewhile(_names_a_class, reversed(body[:index]))
            if any(load.argval in _TRACING_ERRORS for load in loads):
                return True
    return any(each.opname == "POP_TOP" and each.offset in clauses for each in body)  # a bare one


def _names_a_class(instruction: dis.Instruction) -> bool:
    return instruction.opname in {*_GLOBAL_LOADS, *_ATTRIBUTE_LOADS, "BUILD_TUPLE"}


def _attributes_after(body: Sequence[dis.Instruction], index: int) -> tuple[str, ...]:
    following = (body[position] for position in range(index + 1, len(body)))
    loads = itertools.takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, following)
    return tuple(each.argval for each in loads)


def _may_write(each: dis.Instruction) -> bool:
    if each.opname in _ATTRIBUTE_LOADS:
        return each.argval.endswith("_") and not each.argval.endswith("__")
    is_augmented = each.opname == "BINARY_OP" and each.argrepr.endswith("=")
    return is_augmented or each.opname in ("STORE_SUBSCR", "STORE_SLICE")


def _gives_a_class(body: Sequence[dis.Instruction], index: int) -> bool:
    """Whether this ends `x.__class__` or `type(x)`."""
    if body[index].opname == "CALL":
        return body[index].arg == 1 and body[index - 2].argval == "type"
    return body[index].opname in _ATTRIBUTE_LOADS and body[index].argval == "__class__"


def _follows_self(body: Sequence[dis.Instruction], index: int) -> bool:
    before = body[index - 1]
    if before.opname == "CALL":
        return before.arg == 0 and body[index - 2].argval == "super"
    return before.opname.startswith(_LOCAL_LOADS) and before.argval == "self"


def _imports(body: Sequence[dis.Instruction]) -> Iterator[tuple[str, OuterName]]:
    """Yield the variables that import statements bind. One that cannot be told has no name."""
    for index, each in enumerate(body):
        if each.opname != "IMPORT_NAME":
            continue
        level, members = body[index - 2].argval, body[index - 1].argval
        binds = (i for i in body[index:] if i.opname.startswith("STORE_"))
        if members:  # from a.b import c, d
            bound = [OuterName("import", "." * level + each.argval, (name,)) for name in members]
        elif body[index + 1].opname == "IMPORT_FROM":  # import a.b as c
            bound = [OuterName("import", each.argval, ())]
        else:
            bound = [OuterName("import", each.argval.partition(".")[0], ())]
        for reference, bind in zip(bound, binds, strict=False):
            variable = bind.argval if isinstance(bind.argval, str) else bind.argval[0]
            is_local = bind.opname.startswith(("STORE_FAST", "STORE_DEREF"))
            yield variable if is_local else "", reference
