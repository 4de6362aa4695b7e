"""Works out which of vLLM's classes, functions and modules an expression stands for, from annotations.

A value is the set of what it may be. It is empty for whatever is neither vLLM's nor the adapter's, such as a tensor.
A class stands for its instances too, and a container for its items.
"""

import ast
import enum
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from hal.vllm._fit.source import Package


class Mark(enum.Enum):
    MANY = enum.auto()
    """The rest of the value describes a container's items."""
    UNKNOWN = enum.auto()
    """It may be vLLM's, but nothing tells its class."""
    MISSING = enum.auto()
    """It names what does not exist."""


Value: TypeAlias = "frozenset[Scope | Mark]"
PLAIN: Value = frozenset()
MANY, UNKNOWN, MISSING = (frozenset([mark]) for mark in Mark)

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
SCOPES = ast.ClassDef, *FUNCTIONS, *COMPREHENSIONS
_CONTAINERS_HAVE = {*dir(list), *dir(dict), *dir(set)}
_GIVE_THEIR_ARGUMENTS = "type list tuple set dict fromkeys sorted reversed filter iter next min max copy replace"
_MEAN_THEIR_ARGUMENTS = "type Type Optional Union ClassVar Final SkipValidation"
# What vLLM's classes get from others' classes, by the end of the base's name.
_INHERITED = {
    "Enum": ("name", "value"),
    "Logger": dir(logging.Logger),
    "NamedTuple": ("_asdict", "_replace"),
    "Module": ("modules", "named_modules", "parameters", "named_parameters", "state_dict", "register_forward_pre_hook"),
}


class Program:
    """vLLM and the adapter, as one release runs them. A file is read when a name leads to it."""

    def __init__(self, packages: dict[str, Package], release: tuple[int, int]) -> None:
        self._packages, self._release = packages, release
        self.module = functools.cache(self._module)

    def _module(self, name: str) -> Value:
        for top, package in self._packages.items():
            if f"{name}.".startswith(f"{top}."):
                if (found := package.parsed(name.removeprefix(top).split(".")[1:])) is None:
                    return MISSING
                return frozenset([Scope(self, found[0], None, name, is_package=found[1])])
        return PLAIN

    def live(self, nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
        """The nodes, less the branches for other releases."""
        for node in nodes:
            match node:
                case ast.If(test=ast.Compare(ast.Name("RELEASE"), [ast.GtE() | ast.Lt() as test], [ast.Tuple() as at])):
                    reached = self._release >= ast.literal_eval(at)
                    branch = node.body if reached == isinstance(test, ast.GtE) else node.orelse
                    yield from self.live(branch)
                    if branch and isinstance(branch[-1], ast.Return | ast.Raise):
                        return
                case _:
                    yield node


class Scope:
    """A module, class, function or comprehension, and the names that it binds."""

    def __init__(
        self, program: Program, node: ast.AST, parent: "Scope | None", name: str, is_package: bool = False
    ) -> None:
        self.program, self.node, self.parent, self.name, self._is_package = program, node, parent, name, is_package
        self.module: Scope = parent.module if parent else self
        self.child = functools.cache(self._child)
        self._working: set[str] = set()
        self._declared: dict[str, Callable[[], Value]] = {}
        self._assigned: dict[str, list[Callable[[], Value]]] = {}
        self._stars: list[str] = []
        self._indexed = False

    def _child(self, node: ast.AST) -> "Scope":
        named = isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        return Scope(self.program, node, self, f"{self.name}.{vars(node)['name']}" if named else self.name)

    @property
    def is_vllms(self) -> bool:
        return self.module.name.partition(".")[0] == "vllm"

    @property
    def decorators(self) -> list[str]:
        return [last_name(each) for each in vars(self.node).get("decorator_list", ())]

    def nodes(self, below: ast.AST | None = None) -> Iterator[ast.AST]:
        """All in this scope. One that opens another scope is not entered."""
        for node in self.program.live(ast.iter_child_nodes(below or self.node)):
            yield node
            if not isinstance(node, SCOPES):
                yield from self.nodes(node)

    # Names.

    def names(self) -> list[str]:
        """A method's `self.x` is among them, as ".x"."""
        if not self._indexed:
            self._indexed = True
            if isinstance(self.node, FUNCTIONS):
                self._bind_parameters(self.node.args)
            for node in self.nodes():
                self._index(node)
        return [*self._declared, *self._assigned]

    def own(self, name: str) -> "Value | None":
        """What this very scope binds to `name`. An annotation overrules what is assigned."""
        if name not in self.names():
            starred = (each.own(name) for star in self._stars for each in scopes(self.program.module(star)))
            return next((found for found in starred if found is not None), None)
        if name in self._working:
            return PLAIN
        self._working.add(name)
        value = self._declared[name]() if name in self._declared else union(each() for each in self._assigned[name])
        self._working.remove(name)
        return value

    def _index(self, node: ast.AST) -> None:
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                if "setter" not in self.child(node).decorators:  # the last of several overloads is the real one
                    self._assigned[name] = [lambda: frozenset([self.child(node)])]
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    if alias.name == "*" and isinstance(node, ast.ImportFrom):
                        self._stars.append(self._absolute(node))
                    name = alias.asname or alias.name.partition(".")[0]
                    self._assigned.setdefault(name, []).append(functools.partial(self.imported, node, alias, name))
            case ast.AnnAssign(target=target) if bound := _bound_name(target):
                self._declared.setdefault(bound, lambda: self.annotation(node.annotation))
            case ast.Assign():
                for each in node.targets:
                    self._bind(each, node.value, items=False)
            case ast.NamedExpr():
                self._bind(node.target, node.value, items=False)
            case ast.withitem(optional_vars=ast.expr() as target):
                self._bind(target, node.context_expr, items=False)
            case ast.For() | ast.comprehension():
                self._bind(node.target, node.iter, items=True)

    def _bind(self, target: ast.expr, source: ast.expr, items: bool) -> None:
        """Gives `target` the value of `source`, or that of its items."""
        match target, source:
            case (ast.Tuple(targets), ast.Tuple(sources)) if not items and len(targets) == len(sources):
                for each, own in zip(targets, sources, strict=True):
                    self._bind(each, own, items)
            case (ast.Tuple(targets), ast.Call(ast.Name("zip"), sources)) if len(targets) == len(sources):
                for each, own in zip(targets, sources, strict=True):
                    self._bind(each, own, True)
            case (ast.Tuple([_, item]), ast.Call(ast.Name("enumerate"), [own]) | ast.Call(ast.Attribute(own, "items"))):
                self._bind(item, own, True)
            case (ast.Tuple(targets) | ast.List(targets), _):
                for each in targets:
                    self._bind(each, source, True)
            case _ if name := _bound_name(target):
                self._assigned.setdefault(name, []).append(lambda: self.value(source) - (MANY if items else PLAIN))

    def _bind_parameters(self, arguments: ast.arguments) -> None:
        for index, each in enumerate(node for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg)):
            outer = self.parent
            assert outer is not None
            if index == 0 and isinstance(outer.node, ast.ClassDef) and "staticmethod" not in self.decorators:
                self._declared[each.arg] = functools.partial(frozenset, [outer])
            else:
                self._declared[each.arg] = functools.partial(outer.annotation, each.annotation)

    def imported(self, node: ast.Import | ast.ImportFrom, alias: ast.alias, bound: str | None = None) -> Value:
        if isinstance(node, ast.Import):
            return self.program.module(bound if bound and not alias.asname else alias.name)
        module = self.program.module(name := self._absolute(node))
        if name == self.module.name:  # a package that imports its own module
            return self.program.module(f"{name}.{alias.name}")
        return attribute(module, alias.name)

    def _absolute(self, node: ast.ImportFrom) -> str:
        parts = self.module.name.split(".") + [""] * self.module._is_package  # noqa: SLF001
        return ".".join([*parts[: -node.level], *([node.module] if node.module else [])])

    def _lookup(self, name: str) -> Value:
        scope: Scope | None = self
        while scope is not None:
            if (scope is self or not isinstance(scope.node, ast.ClassDef)) and (found := scope.own(name)) is not None:
                return found
            scope = scope.parent
        return PLAIN

    def narrowed(self, test: ast.expr) -> "Scope":
        """The scope in which `test` holds."""
        match test:
            case ast.BoolOp(ast.And(), tests):
                return functools.reduce(Scope.narrowed, tests, self)
            case ast.Call(ast.Name("isinstance"), [ast.Name(name), kinds]):
                inner = Scope(self.program, ast.Pass(), self, self.name)
                inner._declared[name] = lambda: self.value(kinds) - MANY
                return inner
        return self

    # Classes.

    def bases(self) -> Value:
        assert self.parent is not None
        return union(self.parent.annotation(base) for base in vars(self.node)["bases"])

    @functools.cached_property
    def ancestors(self) -> list["Scope"]:
        """The class and then those that it derives from, each before its own bases."""
        assert self.parent is not None
        vars(self)["ancestors"] = [self]  # in case it is its own base
        bases = (each for base in vars(self.node)["bases"] for each in scopes(self.parent.annotation(base)))
        every = [self, *(each for base in bases if isinstance(base.node, ast.ClassDef) for each in base.ancestors)]
        return list(dict.fromkeys(reversed(every)))[::-1]

    @functools.cached_property
    def methods(self) -> list["Scope"]:
        return [self.child(node) for node in self.nodes() if isinstance(node, ast.FunctionDef)]

    def member(self, name: str) -> "Value | None":
        """An attribute of a module, or of a class's instances."""
        if isinstance(self.node, ast.Module):
            return found if (found := self.own(name)) is not None else self.program.module(f"{self.name}.{name}")
        if not isinstance(self.node, ast.ClassDef):
            return PLAIN
        for kind in self.ancestors:
            for scope, bound in ((kind, name), *((method, f".{name}") for method in kind.methods)):
                if (found := scope.own(bound)) is not None:
                    return found
        if any(name in method.set_by_helpers() for kind in self.ancestors for method in kind.methods):
            return PLAIN
        bases = [last_name(base) for kind in self.ancestors for base in vars(kind.node)["bases"]]
        if any(base.endswith(end) and name in names for base in bases for end, names in _INHERITED.items()):
            return PLAIN
        return None

    def set_by_helpers(self) -> Iterator[str]:
        """The attributes that a constructor leaves to functions, which it gives `self` as their first argument."""
        for node in self.nodes() if self.name.endswith(".__init__") else ():
            match node:
                case ast.Call(ast.Name() as function, [ast.Name("self"), *_]):
                    helpers = (each.node for each in scopes(self.value(function)))
                    for helper in (each for each in helpers if isinstance(each, ast.FunctionDef) and each.args.args):
                        for each in ast.walk(helper):
                            match each:
                                case ast.Attribute(ast.Name(owner), name, ast.Store()) if (
                                    owner == helper.args.args[0].arg
                                ):
                                    yield name

    def result(self) -> Value:
        """What a call of this class or function gives."""
        if isinstance(self.node, ast.FunctionDef) and self.parent is not None:
            return self.parent.annotation(self.node.returns)
        return frozenset([self])

    # Expressions.

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(name):
                return self._lookup(name)
            case ast.Attribute(owner, name):
                return attribute(self.value(owner), name)
            case ast.Call(ast.Name("super")):
                kind = self
                while kind.parent is not None and not isinstance(kind.node, ast.ClassDef):
                    kind = kind.parent
                return union(map(kind.annotation, vars(kind.node)["bases"][:1]))  # any others only mark the class
            case ast.Call(function, arguments):
                callee = self.value(function)
                if not callee and last_name(function) in _GIVE_THEIR_ARGUMENTS.split():
                    return union(map(self.value, arguments))
                if Mark.MANY in callee:  # a container's method
                    return callee
                return union(each.result() if isinstance(each, Scope) else frozenset([each]) for each in callee)
            case ast.Subscript(owner, index):
                return self.value(owner) - (PLAIN if isinstance(index, ast.Slice) else MANY)
            case ast.BoolOp(values=options):
                return union(map(self.value, options))
            case ast.IfExp(body=one, orelse=other) | ast.BinOp(left=one, right=other):
                return self.value(one) | self.value(other)
            case ast.NamedExpr(value=inner) | ast.Starred(inner):
                return self.value(inner)
            case ast.Tuple(items) | ast.List(items) | ast.Set(items) | ast.Dict(values=items):
                return _many(union(map(self.value, items)))
            case ast.ListComp(item) | ast.SetComp(item) | ast.GeneratorExp(item) | ast.DictComp(value=item):
                return _many(self.child(node).filtered().value(item))
        return PLAIN

    def filtered(self) -> "Scope":
        """The scope of a comprehension's items."""
        tests = [test for each in vars(self.node)["generators"] for test in each.ifs]
        return functools.reduce(Scope.narrowed, tests, self)

    def annotation(self, node: ast.expr | None) -> Value:
        match node:
            case None | ast.Name("Any"):
                return UNKNOWN
            case ast.Name("Self"):
                return frozenset([self])
            case ast.Constant(str(text)):
                try:
                    return self.annotation(ast.parse(text, mode="eval").body)
                except (SyntaxError, ValueError):
                    return UNKNOWN
            case ast.BinOp(one, _, other):
                return self.annotation(one) | self.annotation(other)
            case ast.Subscript(generic, index):
                name, arguments = last_name(generic), index.elts if isinstance(index, ast.Tuple) else [index]
                if (kind := self.value(generic)) or name in ("Literal", "Callable"):
                    return kind
                if name == "Annotated":
                    return union(map(self.annotation, arguments[:1]))
                if name in _MEAN_THEIR_ARGUMENTS.split():
                    return union(map(self.annotation, arguments))
                return _many(union(map(self.annotation, arguments if name == "tuple" else arguments[-1:])))
        return self.value(node)


def is_pythons(owner: Value, name: str) -> bool:
    """Whether any object has this attribute, or any container."""
    return name != "__init__" and (name.startswith("__") or (Mark.MANY in owner and name in _CONTAINERS_HAVE))


def attribute(owner: Value, name: str) -> Value:
    if is_pythons(owner, name):
        return PLAIN if name.startswith("__") else owner
    members = union(MISSING if (found := each.member(name)) is None else found for each in scopes(owner))
    properties = [each for each in scopes(members) if {"property", "cached_property"} & {*each.decorators}]
    return union((members - {*properties}, owner & (UNKNOWN | MISSING), *(each.result() for each in properties)))


def scopes(value: Value) -> list[Scope]:
    return sorted((each for each in value if isinstance(each, Scope)), key=lambda each: each.name)


def union(values: Iterable[Value]) -> Value:
    return PLAIN.union(*values)


def last_name(node: ast.expr) -> str:
    """Of `a.b`, `a.b()` or `a.b[c]`, it is "b"."""
    match node:
        case ast.Name(name) | ast.Attribute(attr=name):
            return name
        case ast.Call(inner) | ast.Subscript(inner):
            return last_name(inner)
    return ""


def _many(items: Value) -> Value:
    return items and items | MANY


def _bound_name(target: ast.expr) -> str | None:
    match target:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name("self"), name):
            return f".{name}"
    return None
