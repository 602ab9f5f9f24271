"""Reads a pickle without running it: each call that it would make becomes an inert `Call`."""

from __future__ import annotations

import pickletools
import re
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hyperhooks._torch.checkpoints import REBUILDS

MAX_OPERATIONS = 5_000_000

_HARMLESS = re.compile(
    r"""collections\.(OrderedDict|Counter|defaultdict|deque)
    |(builtins|__builtin__)\.(set|frozenset|dict|list|tuple|bytes|bytearray|complex)
    |_codecs\.encode
    |torch\.nn\.parameter\.(Parameter|Buffer)
    |torch\.((cuda|storage)\.)?[A-Z][A-Za-z0-9]*Storage
    |torch\.(Tensor|Size|device|bool|(b?float|complex|q?u?int|bits)[0-9]\w*|per_(tensor|channel)_affine\w*)""",
    re.VERBOSE,
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")


class Name(NamedTuple):
    dotted: str


class Reference(NamedTuple):
    """To something outside the pickle. In a checkpoint, that is a storage."""

    key: Any


@dataclass(eq=False)
class Call:
    """An object that the pickle would build. Lists, sets and dicts are calls of nothing."""

    function: Any = None
    arguments: Any = ()
    members: list[Any] = field(default_factory=list)
    entries: list[tuple[Any, Any]] = field(default_factory=list)


class PickleReader:
    """Reads one pickle after another, and remembers what they named and referred to."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self.references: list[Any] = []

    @property
    def unsafe_names(self) -> list[str]:
        return [name for name in self.names if not (_HARMLESS.fullmatch(name) or REBUILDS.fullmatch(name))]

    def read(self, stream: Any) -> Any:
        """The next pickle's value, or a ValueError."""
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about bad escapes in the pickle's strings
                for count, (operation, argument, _) in enumerate(pickletools.genops(stream)):
                    if count > MAX_OPERATIONS:
                        raise ValueError(f"it has over {MAX_OPERATIONS:,} operations")
                    self._apply(operation.name, argument)
            return self._stack.pop()
        except (LookupError, AttributeError, MemoryError, OverflowError):
            raise ValueError("its operations do not fit together") from None

    def _apply(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "MARK":
                self._below_marks.append(stack)
                self._stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                members = self._pop(1) if name == "APPEND" else self._pop_marked()
                self._stack[-1].members.extend(members)
            case "SETITEM" | "SETITEMS":
                entries = _pairs(self._pop(2) if name == "SETITEM" else self._pop_marked())
                self._stack[-1].entries.extend(entries)
            case "POP" | "POP_MARK" | "BUILD":
                self._pop(1) if stack and name != "POP_MARK" else self._pop_marked()
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                value = self._value(name, argument)
                self._stack.append(value)

    def _value(self, name: str, argument: Any) -> Any:
        match name:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "DUP":
                return self._stack[-1]
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self._pop(0 if name == "EMPTY_TUPLE" else int(name[-1]))
            case "TUPLE":
                return self._pop_marked()
            case "EMPTY_LIST" | "EMPTY_SET" | "EMPTY_DICT":
                return Call()
            case "LIST" | "FROZENSET" | "OBJ":
                return Call(members=list(self._pop_marked()))
            case "DICT":
                return Call(entries=_pairs(self._pop_marked()))
            case "GLOBAL":
                return self._name(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._name(*self._pop(2))
            case "EXT1" | "EXT2" | "EXT4":
                return self._name("copyreg", f"extension_{argument}")
            case "INST":
                return Call(self._name(*argument.split(" ", 1)), self._pop_marked())
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return Call(*self._pop(3 if name == "NEWOBJ_EX" else 2)[:2])
            case "PERSID" | "BINPERSID":
                self.references.append(argument if name == "PERSID" else self._stack.pop())
                return Reference(self.references[-1])
        return argument if _LITERAL.fullmatch(name) else _CONSTANTS[name]

    def _name(self, module: Any, name: Any) -> Name:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("it computes a name")
        dotted = f"{module[:200]}.{name[:200]}"
        self.names[dotted] = None
        return Name(dotted)

    def _pop(self, count: int) -> tuple[Any, ...]:
        return tuple(reversed([self._stack.pop() for _ in range(count)]))

    def _pop_marked(self) -> tuple[Any, ...]:
        marked, self._stack = self._stack, self._below_marks.pop()
        return tuple(marked)


def _pairs(flat: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    return list(zip(flat[::2], flat[1::2], strict=True))
