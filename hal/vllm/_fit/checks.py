"""Holds each import, attribute, call and override in the adapter's source against vLLM's source."""

import ast
import itertools
from collections.abc import Iterator
from inspect import Parameter, Signature
from pathlib import Path

from hal.vllm._fit.scopes import (
    COMPREHENSIONS,
    PLAIN,
    SCOPES,
    Mark,
    Program,
    Scope,
    attribute,
    is_pythons,
    last_name,
    scopes,
)
from hal.vllm._fit.source import Package

ADAPTER = Path(__file__).parents[1]
# Any other public name that we define in a subclass of vLLM's must be an override.
_OUR_OWN = ("prepare",)
# vLLM calls these on a backend although no base class has them, so one of its own backends shows their arguments.
_EXAMPLES = {
    "record_logical_topk_ready": ("vllm.model_executor.layers.attention.sparse_mla_attention", "SparseMLACommonImpl"),
    "do_kv_cache_update": ("vllm.v1.attention.backends.triton_attn", "TritonAttentionImpl"),
}


def misfits(vllm: Package, release: tuple[int, int], adapter: Path = ADAPTER) -> list[str]:
    """A sentence for each, with the first place in the adapter that relies on it."""
    program = Program({"vllm": vllm, "hal.vllm": Package(adapter)}, release)
    files = sorted(path.relative_to(adapter) for path in adapter.rglob("*.py"))
    names = (".".join(file.with_suffix("").parts) for file in files if file.parts[0] not in ("_fit", "__main__.py"))
    modules = [each for name in names for each in scopes(program.module(f"hal.vllm.{name}".removesuffix(".__init__")))]
    classes = [module.child(node) for module in modules for node in module.nodes() if isinstance(node, ast.ClassDef)]
    bases = {base for kind in classes for base in kind.ancestors[1:]}

    found = [(module, *each) for module in modules for each in _below(module.node, module)]
    found += [(kind.module, kind.node, each) for kind in classes if kind not in bases for each in _abstract(kind)]
    places: dict[str, str] = {}
    for module, node, misfit in found:
        places.setdefault(misfit, f"{module.name}, line {vars(node)['lineno']}")
    return [f"{misfit} ({place})" for misfit, place in places.items()]


def _below(parent: ast.AST, scope: Scope) -> Iterator[tuple[ast.AST, str]]:
    for node in scope.program.live(ast.iter_child_nodes(parent)):
        inner = scope
        match parent:
            case ast.If(body=guarded) if node in guarded:
                inner = scope.narrowed(parent.test)
            case ast.IfExp() if node is parent.body:
                inner = scope.narrowed(parent.test)
            case ast.BoolOp(ast.And(), tests) if isinstance(node, ast.expr):
                inner = scope.narrowed(ast.BoolOp(parent.op, tests[: tests.index(node)]))
            case _ if isinstance(parent, COMPREHENSIONS) and not isinstance(node, ast.comprehension):
                inner = scope.filtered()
        yield from ((node, misfit) for misfit in _at(node, inner))
        yield from _below(node, inner.child(node) if isinstance(node, SCOPES) else inner)


def _at(node: ast.AST, scope: Scope) -> Iterator[str]:
    match node:
        case ast.Import() | ast.ImportFrom():
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if f"{module}{alias.name}".startswith("vllm") and Mark.MISSING in scope.imported(node, alias):
                    yield f"{module}{alias.name} is gone"
        case ast.Attribute(owner, name):
            yield from _attribute(scope, owner, name)
        case ast.Call(ast.Name("getattr" | "setattr"), [owner, *_]) if scope.value(owner):
            yield f"`{ast.unparse(node)}` cannot be checked. Write the attribute out"
        case ast.Call(function) if Mark.MANY not in (callee := scope.value(function)):
            for each in scopes(callee):
                yield from _call(node, each)
        case ast.ClassDef():
            yield from _subclass(scope.child(node))


def _attribute(scope: Scope, owner: ast.expr, name: str) -> Iterator[str]:
    if is_pythons(value := scope.value(owner), name):
        return
    if Mark.UNKNOWN in value:
        yield f"the class of `{ast.unparse(owner)}` is not annotated, so its `{name}` cannot be checked"
    for each in scopes(value):
        if not each.is_vllms and each.member(name) is not None:
            continue  # ours is there, and if its class is gone then so is an import
        whole = not isinstance(each.node, ast.ClassDef) or _has_its_bases(each)
        if whole and Mark.MISSING in attribute(frozenset([each]), name):
            yield f"{each.name}.{name} is gone"


def _has_its_bases(kind: Scope) -> bool:
    """A base that is gone has been reported, and would make all its members seem gone too."""
    return not any(Mark.MISSING in each.bases() for each in kind.ancestors if not each.is_vllms)


def _call(call: ast.Call, callee: Scope) -> Iterator[str]:
    is_class = isinstance(callee.node, ast.ClassDef)
    if not any(each.is_vllms for each in (callee.ancestors if is_class else [callee])):
        return
    signature = _constructor(callee) if is_class else _signature(callee)
    if signature is not None:
        given = [each for each in call.args if not isinstance(each, ast.Starred)]
        named = {each.arg: each for each in call.keywords if each.arg}
        whole = len(given) + len(named) == len(call.args) + len(call.keywords)
        try:
            (signature.bind if whole else signature.bind_partial)(*given, **named)
        except TypeError as error:
            yield f"our call of {callee.name} does not fit: {error}"


def _subclass(kind: Scope) -> Iterator[str]:
    theirs = [each for each in kind.ancestors if each.is_vllms]
    if not theirs or not _has_its_bases(kind):
        return
    fields = _fields(kind) if "dataclass" in kind.decorators else {}
    for name in kind.names():
        if name in fields or (name.startswith("_") and name != "__init__"):
            continue
        module, example = _EXAMPLES.get(name, ("", ""))
        owners = *theirs, *scopes(attribute(kind.program.module(module), example))
        if members := [member for each in owners if (member := each.member(name)) is not None]:
            for base, ours in itertools.product(scopes(members[0]), scopes(kind.own(name) or PLAIN)):
                yield from _override(base, ours)
        elif name not in (*_OUR_OWN, "__init__"):
            yield f"{theirs[0].name}.{name}, which we override, is gone"


def _abstract(kind: Scope) -> Iterator[str]:
    for name in dict.fromkeys(name for each in kind.ancestors if each.is_vllms for name in each.names()):
        for method in scopes(kind.member(name) or PLAIN):
            if "abstractmethod" in method.decorators:
                yield f"{method.name} is abstract, and {kind.name} lacks it"


def _override(base: Scope, ours: Scope) -> Iterator[str]:
    """We must name each of the base's arguments, in its place, as one that `**options` swallows would go unseen."""
    wanted, taken = _signature(base), _signature(ours)
    if wanted is None or taken is None:
        return
    if ("property" in base.decorators) != ("property" in ours.decorators):
        yield f"only one of {base.name} and {ours.name} is a property"
    for index, (name, each) in enumerate(wanted.parameters.items()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            fits = any(own.kind == each.kind for own in taken.parameters.values())
        else:
            fits = name in (
                taken.parameters if each.kind == each.KEYWORD_ONLY else [*taken.parameters][index : index + 1]
            )
        if not fits:
            yield f"{base.name} has the argument `{name}`, which {ours.name} does not take there"
    for name, own in taken.parameters.items():
        needed = own.default is own.empty and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
        if needed and name not in wanted.parameters:
            yield f"{base.name} has lost the argument `{name}`"


def _signature(function: Scope) -> Signature | None:
    """Without `self`."""
    if not isinstance(function.node, ast.FunctionDef):
        return None
    given = function.node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    every = [
        *((each, Parameter.POSITIONAL_OR_KEYWORD, default) for each, default in zip(positional, defaults, strict=True)),
        (given.vararg, Parameter.VAR_POSITIONAL, None),
        *((each, Parameter.KEYWORD_ONLY, x) for each, x in zip(given.kwonlyargs, given.kw_defaults, strict=True)),
        (given.kwarg, Parameter.VAR_KEYWORD, None),
    ]
    parameters = [Parameter(each.arg, kind, default=x or Parameter.empty) for each, kind, x in every if each]
    in_class = function.parent is not None and isinstance(function.parent.node, ast.ClassDef)
    return _unchecked(parameters[in_class and "staticmethod" not in function.decorators :])


def _constructor(kind: Scope) -> Signature | None:
    for each in kind.ancestors:
        for method in scopes(each.own("__init__") or PLAIN):
            return _signature(method)
        if _is_record(each):
            fields = {name: x for base in each.ancestors[::-1] if _is_record(base) for name, x in _fields(base).items()}
            return _unchecked(sorted(fields.values(), key=lambda field: field.kind))
    return None


def _is_record(kind: Scope) -> bool:
    return bool({"dataclass", "config", "NamedTuple"} & {*kind.decorators, *map(last_name, vars(kind.node)["bases"])})


def _fields(kind: Scope) -> dict[str, Parameter]:
    """The arguments that a dataclass adds to its constructor."""
    by_name = any("kw_only=True" in ast.unparse(each) for each in vars(kind.node)["decorator_list"])
    fields = {}
    for node in kind.nodes():
        match node:
            case ast.AnnAssign(ast.Name(name), annotation, value) if last_name(annotation) != "ClassVar":
                options = {"default": ""} if value else {}
                if isinstance(value, ast.Call) and last_name(value).lower() == "field":
                    options = {str(each.arg): ast.unparse(each.value) for each in value.keywords}
                named = by_name or options.get("kw_only") == "True"
                default = None if options.keys() & {"default", "default_factory"} else Parameter.empty
                if options.get("init") != "False":
                    place = Parameter.KEYWORD_ONLY if named else Parameter.POSITIONAL_OR_KEYWORD
                    fields[name] = Parameter(name, place, default=default)
    return fields


def _unchecked(parameters: list[Parameter]) -> Signature:
    """The source was parsed but never compiled, so it may not be valid."""
    return Signature(parameters, __validate_parameters__=False)
