"""Tells from a hook's bytecode that it only watches, as one that counts tokens does.

Such a hook is no part of what the model computes. The test errs on one side only: what it does not know may act.
"""

import builtins
import collections
import dis
import functools
import types
from typing import Any

_PURE_BUILTINS = {"len", "int", "float", "bool", "str", "sum", "min", "max", "tuple", "list", "print", "isinstance"}
_READS = {
    *("shape", "size", "numel", "nelement", "ndim", "dim", "dtype", "device", "item", "tolist", "get"),
    *("detach", "clone", "cpu", "float", "flatten", "reshape", "view", "squeeze", "sum", "mean", "norm", "abs", "max"),
}
_RECORDS = {"append", "extend", "add", "update", "__setitem__"}  # of a container, on which they return None
_DATA = (int, float, bool, str, list, set, dict, collections.deque, collections.Counter, collections.defaultdict)
_IDLE = {"RESUME", "NOP", "COPY_FREE_VARS", "KW_NAMES", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "TO_BOOL"}
_COMPUTES = ("BINARY_", "BUILD_", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "UNARY_", "FORMAT_", "UNPACK_SEQUENCE")


class _Value:
    """What is known of a value on the hook's stack, unless it is one of the hook's own objects."""


_GIVEN = _Value()  # it may be, or hold, one of the model's tensors
_HELD = _Value()  # it was read from the hook's own data
_READER, _RECORDER = _Value(), _Value()  # methods and functions that may be called


class _MayActError(Exception):
    pass


def only_watches(hook: Any) -> bool:
    """Whether it returns None, calls nothing unknown, and writes only to plain data of its own."""
    bound: list[object] = []
    if type(hook) is functools.partial and not hook.keywords:
        hook, bound = hook.func, list(hook.args)
    if not isinstance(hook, types.FunctionType | types.MethodType):
        hook = hook.__call__
    if isinstance(hook, types.MethodType):
        hook, bound = hook.__func__, [hook.__self__, *bound]
    if not isinstance(hook, types.FunctionType):
        return False
    try:
        _Run(hook, bound).check()
    except (_MayActError, IndexError, KeyError, ValueError):  # the last three: unknown bytecode, or an unbound name
        return False
    return True


def _require(condition: bool) -> None:
    if not condition:
        raise _MayActError


def _is_own(value: object) -> bool:
    return value is _HELD or type(value) in _DATA


class _Run:
    """Follows the instructions in order. Where two branches may meet, nothing is known of the stack's values."""

    def __init__(self, function: types.FunctionType, bound: list[object]) -> None:
        self._function, code = function, function.__code__
        names = code.co_varnames[: code.co_argcount]
        defaults = zip(reversed(names[3 + len(bound) :]), reversed(function.__defaults__ or ()), strict=False)
        self._locals: dict[str, object] = dict(defaults) | dict(zip(names, bound, strict=False))
        self._cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._stack: list[Any] = []

    def check(self) -> None:
        for instruction in dis.get_instructions(self._function):
            name = instruction.opname
            if instruction.is_jump_target:
                self._stack = [_GIVEN] * len(self._stack)
            if name not in _IDLE:
                self._follow(name, instruction)

    def _follow(self, name: str, instruction: dis.Instruction) -> None:
        stack, argument = self._stack, instruction.argval
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(None if argument is None else _GIVEN)
        elif name.startswith("LOAD_FAST"):
            stack += [self._locals.get(each, _GIVEN) for each in ([argument] if type(argument) is str else argument)]
        elif name == "LOAD_DEREF":
            stack.append(self._cells[argument].cell_contents)
        elif name == "LOAD_GLOBAL":
            found = self._function.__globals__.get(argument, vars(builtins).get(argument, _GIVEN))
            stack.append(_READER if argument in _PURE_BUILTINS and found is vars(builtins)[argument] else found)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(self._attribute(stack.pop(), argument))
        elif name in ("CALL", "CALL_KW"):
            del stack[len(stack) - argument - (name == "CALL_KW") :]
            _require((called := stack.pop()) is _READER or called is _RECORDER)
            stack.append(None if called is _RECORDER else _GIVEN)
        elif name.startswith(_COMPUTES):
            pushed = argument if name == "UNPACK_SEQUENCE" else 1
            count = pushed - dis.stack_effect(instruction.opcode, instruction.arg)
            first = [stack.pop() for _ in range(count)][-1] if count else _GIVEN
            in_place = name == "BINARY_OP" and instruction.argrepr.endswith("=")
            _require(_is_own(first) or not in_place)
            is_item = name == "BINARY_SUBSCR" or instruction.argrepr == "[]"
            stack += [_HELD if is_item and _is_own(first) else _GIVEN] * pushed
        elif name.startswith("STORE_"):
            self._store(name, argument)
        elif name == "COPY":
            stack.append(stack[-argument])
        elif name == "SWAP":
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif name == "POP_TOP" or name.startswith("POP_JUMP"):
            stack.pop()
        elif name == "JUMP_FORWARD":
            del stack[-1:]  # the value of a conditional expression, which its other branch pushes again
        elif name in ("RETURN_VALUE", "RETURN_CONST"):
            _require((stack.pop() if name == "RETURN_VALUE" else argument) is None)
        else:
            _require(name == "PUSH_NULL")

    def _attribute(self, owner: Any, name: str) -> object:
        if (type(owner) in _DATA and name in _RECORDS) or (owner is _HELD and name in ("append", "extend")):
            return _RECORDER
        if isinstance(owner, _Value) or _is_own(owner):
            _require(name in _READS)
            return _READER
        return getattr(owner, "__dict__", {})[name]

    def _store(self, name: str, argument: str) -> None:
        stack = self._stack
        if name == "STORE_SUBSCR":
            _require(type(stack[-2]) in _DATA)
            del stack[-3:]
        elif name == "STORE_ATTR":
            _require(not isinstance(stack[-1], _Value) and argument in getattr(stack[-1], "__dict__", {}))
            del stack[-2:]
        else:
            _require(name in ("STORE_DEREF", "STORE_GLOBAL") or (name == "STORE_FAST" and argument not in self._locals))
            stack.pop()
