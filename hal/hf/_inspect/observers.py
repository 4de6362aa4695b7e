"""Tells from a hook's bytecode that it only watches, as one that counts tokens does.

Such a hook is no part of what the model computes. The test errs on one side only: what it does not know may act.
"""

import builtins
import collections
import dis
import functools
import inspect
import math
import time
import types
from typing import Any

import torch

_PURE = (len, int, float, bool, str, sum, min, max, any, all, tuple, list, print, isinstance, type, hasattr, range)
_PURE_IDS = set(map(id, (*_PURE, enumerate, zip, math.prod, time.time, time.perf_counter, torch.is_tensor)))
_READS = {
    *("size", "numel", "nelement", "dim", "item", "tolist", "get", "keys", "values", "items"),
    *("detach", "clone", "cpu", "float", "flatten", "reshape", "view", "squeeze", "sum", "mean", "norm", "abs", "max"),
}
_RECORDS = {"append", "extend", "add", "update", "__setitem__"}  # of a container, on which they return None
_CONTAINERS = (list, set, dict, collections.deque, collections.Counter, collections.defaultdict)
_DATA = (int, float, bool, str, *_CONTAINERS)
_IDLE = ("RESUME", "NOP", "COPY_FREE_VARS", "KW_NAMES", "PRECALL", "EXTENDED_ARG", "NOT_TAKEN", "TO_BOOL", "PUSH_NULL")
_COMPUTES = ("BINARY_", "BUILD_", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "UNARY_", "FORMAT_", "UNPACK_SEQUENCE", "YIELD")
_MOVES = ("POP_", "JUMP_", "FOR_ITER", "END_FOR", "LIST_APPEND", "LOAD_CLOSURE", "MAKE_CELL", "RETURN_GENERATOR")


class _Value:
    """What is known of a value on the hook's stack, unless it is one of the hook's own objects."""


_GIVEN = _Value()  # it may be, or hold, one of the model's tensors
_HELD = _Value()  # it is a constant, or was read from the hook's own data
_READER, _RECORDER = _Value(), _Value()  # methods and functions that may be called
_ITERATOR = _Value()


class _MayActError(Exception):
    pass


def records_of(hook: Any) -> set[object] | None:
    """What a hook writes to, if it returns None, calls nothing unknown, and writes only to plain data of its own.

    An object is given as its id, and a global variable as the id of its namespace and its name.
    """
    bound: list[object] = []
    if type(hook) is functools.partial and not hook.keywords:
        hook, bound = hook.func, list(hook.args)
    if not isinstance(hook, types.FunctionType | types.MethodType):
        hook = hook.__call__
    if isinstance(hook, types.MethodType):
        hook, bound = hook.__func__, [hook.__self__, *bound]
    if not isinstance(hook, types.FunctionType):
        return None
    names, records = hook.__code__.co_varnames[: hook.__code__.co_argcount], set[object]()
    defaults = zip(reversed(names[3 + len(bound) :]), reversed(hook.__defaults__ or ()), strict=False)
    known = dict(defaults) | dict(zip(names, bound, strict=False))
    try:
        return records if _Run(hook, hook.__code__, known, records).returns() is None else None
    except (_MayActError, LookupError, ValueError, RecursionError):  # also unknown bytecode, or an unbound name
        return None


@functools.lru_cache(maxsize=4096)
def only_added_to(code: types.CodeType) -> frozenset[str]:
    """The outer variables that code uses only as in `x.append(...)`, `x += ...` or `x["key"] += ...`."""
    uses, listed = collections.Counter[str](), list(dis.get_instructions(code))
    for one, second, third in zip(listed, listed[1:], [*listed[2:], listed[0]], strict=False):
        if one.argrepr == "+=" and second.opname in ("STORE_DEREF", "STORE_GLOBAL"):
            uses[second.argval] -= 1
        elif one.opname in ("LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CLOSURE", "LOAD_FAST"):
            appends = second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in ("append", "extend")
            uses[one.argval] += not appends and (second.opname, third.opname, third.arg) != ("LOAD_CONST", "COPY", 2)
    inner = any(isinstance(each, types.CodeType) for each in code.co_consts)  # it may read any global
    return frozenset(name for name, count in uses.items() if not count and (not inner or name in code.co_freevars))


def _require(condition: bool) -> None:
    if not condition:
        raise _MayActError


def _is_own(value: object) -> bool:
    return value is _HELD or type(value) in _DATA


def _either(one: object, other: object) -> object:
    return one if one is other else _GIVEN


class _Run:
    """Follows the instructions of a function, or of a comprehension in it. `known` has some of its arguments."""

    def __init__(self, function: Any, code: types.CodeType, known: dict[str, object], records: set[object]) -> None:
        self._function, self._code, self._records = function, code, records
        stars = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]
        self._locals: dict[str, object] = dict.fromkeys(arguments, _GIVEN) | known
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._cells = {name: cell for name, cell in cells if name in code.co_freevars}

    def returns(self) -> object:
        """None if it always returns that. A local stands for all that it ever holds, so it may take several passes."""
        before = list(map(id, self._locals.values()))
        result: object = None
        self._stack: list[Any] = []
        stacks, goes_on = dict[int, list[Any]](), True
        for instruction in dis.get_instructions(self._code):
            name, at = instruction.opname, instruction.offset
            if not goes_on:
                self._stack = stacks[at]
            elif at in stacks:
                self._stack = list(map(_either, self._stack, stacks[at]))
            goes_on = not name.startswith(("RETURN_VALUE", "RETURN_CONST", "JUMP_FORWARD", "JUMP_BACKWARD"))
            if instruction.opcode in dis.hasjrel:
                there = self._moved(instruction, jump=True)
                stacks[instruction.argval] = list(map(_either, there, stacks.get(instruction.argval, there)))
            if name in ("RETURN_VALUE", "RETURN_CONST"):
                result = _either(result, self._stack.pop() if name == "RETURN_VALUE" else instruction.argval)
            elif name.startswith(_MOVES):
                self._stack = self._moved(instruction, jump=False)
            elif name not in _IDLE:
                self._follow(name, instruction)
            self._records.update(id(each) for each in self._stack[-2:] if type(each) in _CONTAINERS)
        return result if before == list(map(id, self._locals.values())) else self.returns()

    def _moved(self, instruction: dis.Instruction, jump: bool) -> list[Any]:
        change = dis.stack_effect(instruction.opcode, instruction.arg, jump=jump)
        return self._stack[: len(self._stack) + change] + [_GIVEN] * change

    def _follow(self, name: str, instruction: dis.Instruction) -> None:
        stack, argument = self._stack, instruction.argval
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            if isinstance(argument, types.CodeType):
                _Run(self._function, argument, {}, self._records).returns()
            stack.append(None if argument is None else _HELD)
        elif name.startswith("LOAD_FAST"):
            stack += [self._locals.get(each, _GIVEN) for each in ([argument] if type(argument) is str else argument)]
        elif name == "LOAD_DEREF":
            stack.append(self._cells[argument].cell_contents if argument in self._cells else _GIVEN)
        elif name == "LOAD_GLOBAL":
            stack.append(self._function.__globals__.get(argument, vars(builtins).get(argument, _GIVEN)))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(self._attribute(stack.pop(), argument))
        elif name in ("MAKE_FUNCTION", "GET_ITER"):  # a function's code was followed when it was loaded
            self._stack = [*self._moved(instruction, jump=False)[:-1], _ITERATOR if name == "GET_ITER" else _READER]
        elif name in ("CALL", "CALL_KW"):
            # A comprehension's iterator is not counted among its arguments.
            del stack[len(stack) - (argument or stack[-1] is _ITERATOR) - (name == "CALL_KW") :]
            stack.append(self._result(stack.pop()))
        elif name.startswith(_COMPUTES):
            pushed = argument if name == "UNPACK_SEQUENCE" else 1
            count = pushed - dis.stack_effect(instruction.opcode, instruction.arg)
            first = [stack.pop() for _ in range(count)][-1] if count else _GIVEN
            in_place = name == "BINARY_OP" and instruction.argrepr.endswith("=")
            _require(not in_place or (_is_own(first) and instruction.argrepr == "+="))
            is_item = name == "BINARY_SUBSCR" or instruction.argrepr == "[]"
            stack += [_HELD if (is_item or in_place) and _is_own(first) else _GIVEN] * pushed
        elif name == "COPY":
            stack.append(stack[-argument])
        elif name == "SWAP":
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        else:
            self._store(name, argument)

    def _result(self, called: Any) -> object:
        if called is _RECORDER:
            return None
        if called is _READER or id(called) in _PURE_IDS:
            return _GIVEN
        _require(isinstance(called, types.FunctionType))
        return _Run(called, called.__code__, {}, self._records).returns()

    def _attribute(self, owner: Any, name: str) -> object:
        if (type(owner) in _DATA and name in _RECORDS) or (owner is _HELD and name in ("append", "extend")):
            return _RECORDER
        if isinstance(owner, _Value) or _is_own(owner):
            return _READER if name in _READS else _GIVEN
        found = inspect.getattr_static(owner, name, _GIVEN)
        _require(not isinstance(found, property))
        return found

    def _store(self, name: str, argument: str) -> None:
        stack = self._stack
        if name == "STORE_SUBSCR":
            _require(type(stack[-2]) in _DATA)
            del stack[-2:]
        elif name == "STORE_ATTR":
            owner = stack.pop()
            _require(not isinstance(owner, types.ModuleType | type))
            _require(type(inspect.getattr_static(owner, argument, _GIVEN)) in (*_DATA, type(None), torch.Tensor))
            self._records.add(id(owner))
        elif name == "STORE_FAST":
            self._locals[argument] = _either(stack[-1], self._locals.get(argument, stack[-1]))
        elif name == "STORE_GLOBAL":
            self._records.add((id(self._function.__globals__), argument))
        else:
            _require(name == "STORE_DEREF")
            self._records.update([id(self._cells[argument])] if argument in self._cells else [])
        stack.pop()
