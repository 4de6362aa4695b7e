"""Describes everything that a model computes with, by following references from it: data, classes and code.

That covers its tensors, offloaded ones too, its config, each module's class and attributes, the functions that those
call, patches and forward hooks with all that they use, torch's modes, and its precision for float32 products.
"""

import collections
import contextvars
import dis
import enum
import functools
import gc
import hashlib
import itertools
import logging
import operator
import os
import pathlib
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as torch_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from transformers import AttentionInterface, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.utils.generic import GeneralInterface

from hal.hf._inspect.observers import only_added_to, records_of

_MOST_ITEMS = 2_000_000
# Their functions count by name, except in the files that define the model's layers. Whatever a program has put in
# the place of one is described in full.
_LIBRARIES = {"hal", "torch", "numpy", "transformers", "huggingface_hub", "peft", "accelerate", "triton"}
_LESSER_LIBRARIES = {*sys.stdlib_module_names, "einops", "kernels", "typing_extensions", "packaging"}
_STANDARD = str(pathlib.Path(dis.__file__).parent)
_HOOKS = "_forward_pre_hooks", "_forward_hooks"
# These say how a model was loaded, is saved or is trained. The engine itself sets `training` and the attention.
_NOT_OF_A_MODULE = {
    *(vars(torch.nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}),
    *("gradient_checkpointing", "_gradient_checkpointing_func", "padding_idx", "_is_hf_initialized"),
    *("_compiled_call_impl", "_is_torch_compile"),
}
_NOT_OF_A_MODEL = _NOT_OF_A_MODULE | {"name_or_path", "generation_config", "peft_config", "hf_device_map"}
_NOT_OF_A_MODEL |= {"hf_quantizer", "model_tags", "warnings_issued", "all_tied_weights_keys", "kernel_config"}
_NOT_OF_A_CONFIG = {"architectures", "dtype", "transformers_version", "use_cache", "_name_or_path", "_commit_hash"}
_NOT_OF_A_CONFIG |= {"pad_token_id", "bos_token_id", "eos_token_id", "_attn_implementation_internal", "model_type"}
_NOT_OF_AN_OBJECT = {"explicit_per_layer_attributes"}
_NOT_OF_A_CLASS = {"__init__", "_abc_impl", "_init_weights", "_auto_class"}
_TEXTUAL = (int, float, complex, str, bytes, range, slice, enum.Enum, pathlib.PurePath, re.Pattern, np.generic)
_TYPE_HINTS = types.UnionType, types.GenericAlias
_PLAIN = {type(None), bool, int, float, str}
_INERT = (torch.device, logging.Logger, type(threading.Lock()), type(threading.RLock()))
_REACH_OUTSIDE = {"open", "input", "eval", "exec", "globals", "__import__"}
_READS_FILES = {"read_text", "read_bytes", "loadtxt", "fromfile", "safe_open"}


class Description:
    """One reading of a model. It is the same in every process that has the same model and code.

    `digest` covers all but the tensors' values and the `precisions`, in which two loadings of a checkpoint may differ.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.text: list[str] = []
        self.precisions: list[str] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []
        """Each with the name of the attribute that leads to it."""
        self.offloaded: list[Mapping[str, torch.Tensor]] = []
        self.unreadable: str | None = None
        """What the model uses that cannot be described, if there is anything."""
        self.has_own_code = False
        """Whether any code is not from the libraries."""
        self._layer_files = {
            cls.__module__ for each in model.modules() for cls in type(each).__mro__ if "forward" in vars(cls)
        } - {torch_module.__name__}
        self._seen: dict[int, tuple[int, object]] = {}
        self._open: set[int] = set()
        self._attribute, self._has_meta, self._is_volatile = "", False, False
        self._dicts: list[Any] = []
        self._objects: list[object] = []
        self._lookups: list[tuple[Any, str]] = []
        self._observers: list[tuple[int, Callable[..., object], set[object]]] = []
        try:
            self._add(model)
            self._add_ambient()
            self._add_observers()
        except RecursionError:
            self.unreadable = "more data than can be read at each call"
        if self._has_meta and not self.offloaded:
            self.unreadable = "weights on the meta device"
        self.digest = hashlib.sha256("\n".join(self.text).encode(errors="backslashreplace")).digest()
        self._dicts = list({id(each): each for each in self._dicts}.values())
        self._counted = [each for _, each in self.tensors if not each.is_inference()]
        self._references = self._read_references()

    def is_current(self) -> bool:
        """Quickly, whether all that was followed still refers to the same objects, and torch has seen no write."""
        if self._is_volatile:
            return False
        (objects, facts), (known, known_facts) = self._read_references(), self._references
        return len(objects) == len(known) and all(map(operator.is_, objects, known)) and facts == known_facts

    def observers_still_watch(self) -> bool:
        """A function that one of them calls may have been replaced."""
        return all(records_of(hook) == records for _, hook, records in self._observers)

    def _read_references(self) -> tuple[list[object], list[object]]:
        """It runs in every step, so no Python code runs for each item. torch has no public counter of writes."""
        filled = list(filter(None, self._dicts))
        objects = [*itertools.chain(*filled, *map(operator.methodcaller("values"), filled)), *_modes()]
        objects += [*gc.get_referents(*self._objects), *itertools.starmap(dict.get, self._lookups)]
        writes = list(map(operator.attrgetter("_version"), self._counted))
        return objects, [list(map(len, self._dicts)), writes, _matmul_precisions()]

    def _add_observers(self) -> None:
        """A hook that only watches counts after all if the model reads what it records."""
        read = {*map(id, self._dicts + self._objects), *((id(space), name) for space, name in self._lookups)}
        for place, hook, records in list(self._observers):
            self._objects.append(hook)
            if records & read:
                self._add((place, hook))

    def _add_ambient(self) -> None:
        """Autocast and the gradient mode are left out, because the engine sets them itself."""
        for name in _HOOKS:
            self._add_hooks(name, getattr(torch_module, f"_global{name}"))
        self._add([mode for mode in _modes() if not _is_library(type(mode).__module__)])
        self._add(torch.Tensor)
        self.precisions += _matmul_precisions()

    def _add(self, value: Any) -> None:
        kind, say = type(value), self.text.append
        if len(self.text) > _MOST_ITEMS:
            raise RecursionError
        if kind in _PLAIN or kind in _TYPE_HINTS or isinstance(value, _TEXTUAL):
            say(repr(value))
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, torch.dtype):
            self.precisions.append(str(value))
        elif isinstance(value, _INERT) or (str(kind.__module__).startswith("hal.") and not callable(value)):
            say("inert")
        elif kind in (tuple, list, set, frozenset, dict, collections.OrderedDict):
            self._add_container(value)
        elif kind is types.MethodType:
            self._add((value.__func__, value.__self__))
        elif id(value) in self._seen:
            say(f"same as {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, torch.nn.Module):
            self._add_module(value)
        elif isinstance(value, PreTrainedConfig):
            self._add_class_of(value)
            self._add_attributes(vars(value), _NOT_OF_A_CONFIG)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, types.FunctionType):
            self._add_function(value)
        elif isinstance(value, types.ModuleType):
            self.text.append(value.__name__)
            if not _is_library(value.__name__):
                self._add_attributes(vars(value), {name for name in vars(value) if name.startswith("__")})
        elif isinstance(value, types.BuiltinFunctionType):
            self.text.append(f"{value.__module__}.{value.__qualname__}")
            self._add(None if isinstance(value.__self__, types.ModuleType) else value.__self__)
        elif isinstance(value, property):
            self._add((value.fget, value.fset))
        elif isinstance(value, staticmethod | classmethod):
            self._add(value.__func__)
        elif isinstance(value, functools.cached_property):
            self._add(value.func)
        elif isinstance(value, functools.partial):
            self._add((value.func, value.args, value.keywords))
        elif hasattr(type(value), "cache_info"):
            self._add(value.__wrapped__)
        elif type(value).__name__ == "OffloadedWeightsLoader":  # accelerate's
            self.offloaded.append(value)
        else:
            self._add_instance(value)

    def _add_instance(self, value: Any) -> None:
        self._add_class_of(value)
        kinds = [cls for cls in type(value).__mro__ if cls is not object]
        if hasattr(value, "__dict__") and all(map(_is_plain_class, kinds)):
            return self._add_attributes(vars(value), _NOT_OF_AN_OBJECT)
        if not kinds or isinstance(value, types.GetSetDescriptorType | types.MemberDescriptorType):
            return None
        self._is_volatile = True  # its state is in no dict, so only a new reading can see a change
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return self.text.append(f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}")
        if isinstance(value, contextvars.ContextVar | weakref.ref):
            return self._add(value() if isinstance(value, weakref.ref) else value.get(None))
        try:
            state = value.__reduce_ex__(4)  # what pickle would save
        except Exception:
            self.unreadable = f"a {type(value).__qualname__} object"
            return None
        return self._add(state if isinstance(state, str) else [*state[1:3], *(list(x or ()) for x in state[3:5])])

    def _add_container(self, items: Any) -> None:
        if id(items) in self._open:
            return self.text.append("itself")
        self._open.add(id(items))
        if isinstance(items, dict):
            self._dicts.append(items)
            # A config's dicts come back from their file in another order.
            is_data = all(type(each) in (*_PLAIN, list, dict) for each in items.values())
            listed = [part for key in (sorted(items, key=repr) if is_data else items) for part in (key, items[key])]
        else:
            self._objects.append(items)
            listed = sorted(items, key=repr) if isinstance(items, set | frozenset) else items
        self.text.append(f"{'dict' if isinstance(items, dict) else 'list'} of {len(listed)}")
        for item in listed:
            self._add(item)
        return self._open.remove(id(items))

    def _add_attributes(self, attributes: Mapping[str, Any], skipped: Iterable[str] = ()) -> None:
        self._dicts.append(attributes)
        for name in sorted(attributes.keys() - skipped):
            self._attribute = name
            self.text.append(name)
            self._add(attributes[name])
        self.text.append("end")

    def _add_tensor(self, tensor: Any) -> None:
        name, is_plain = self._attribute, type(tensor) in (torch.Tensor, torch.nn.Parameter)
        # torch and transformers mark tensors as they load or compile them.
        marks = [each for each in vars(tensor) if each.startswith("_" if is_plain else "_is_") or each == "persistent"]
        self._add_attributes(vars(tensor), marks)
        if not is_plain:
            self._add_class_of(tensor)
            if hasattr(tensor, "__tensor_flatten__"):  # it only wraps tensors, which are among those attributes
                return
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                self.unreadable = f"a {type(tensor).__qualname__} tensor"
                return
        self.text.append("tensor")
        if tensor.is_meta:
            self._has_meta = True
        else:
            self.tensors.append((name, tensor))

    def _add_module(self, module: torch.nn.Module) -> None:
        attributes = vars(module)
        for name in _HOOKS:
            self._add_hooks(name, attributes[name])
        if "_orig_mod" in attributes["_modules"]:  # torch.compile's wrapper, which the engine goes around
            self._dicts.append(attributes["_modules"])
            del self._seen[id(module)]
            return self._add(attributes["_modules"]["_orig_mod"])
        self._add_class_of(module)
        skipped = {"_parameters", "_buffers", *_NOT_OF_A_MODULE}
        if isinstance(module, PreTrainedModel):
            skipped |= _NOT_OF_A_MODEL | (attributes.keys() & _bookkeeping())
        self._add_attributes(attributes["_parameters"])
        self._add_attributes(attributes["_buffers"])
        return self._add_attributes(attributes, skipped)

    def _add_hooks(self, kind: str, hooks: dict[int, Callable[..., object]]) -> None:
        self._dicts.append(hooks)
        for hook in hooks.values():
            if getattr(hook, "__module__", "") == "transformers.utils.output_capturing":
                continue  # transformers leaves these behind once it has been asked for hidden states
            if (records := records_of(hook)) is None:
                self._add((kind, hook))
            else:
                self._observers.append((len(self.text), hook, records))

    def _add_class_of(self, value: object) -> None:
        self._objects.append(value)
        # While an engine runs a model, in any thread, some of its parts have a subclass of their own class.
        self._add(next(cls for cls in type(value).__mro__ if not _is_stand_in(cls)))

    def _add_class(self, cls: type) -> None:
        self.text.append(f"{cls.__module__ if _is_library(cls.__module__) else ''}.{cls.__qualname__}")
        if not cls.__flags__ & _HEAP_TYPE:
            return
        members = vars(cls)
        if self._is_followed(cls.__module__):
            special = {name for name, each in members.items() if name.startswith("__") and not _is_code(each)}
            bookkeeping = _bookkeeping() if issubclass(cls, PreTrainedModel) else set()
            self._add_attributes(members, special | bookkeeping | _NOT_OF_A_CLASS)
        else:
            self._add_attributes(members, {name for name, each in members.items() if not _is_patch(each)})
        self._add(cls.__bases__)

    def _add_function(self, function: types.FunctionType) -> None:
        if hasattr(function, "_torchdynamo_orig_callable"):  # the engine runs it eagerly
            return self._add(vars(function)["_torchdynamo_orig_callable"])
        home, code = _home(function), function.__code__
        outer = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        tallies = set() if _is_library(home) else _tallies(function, outer)
        read = [cell for name, cell in outer.items() if name not in tallies]
        self._objects += [function, *read]
        cells = gc.get_referents(*read)
        if not self._is_followed(home):
            self.text.append(f"{home}.{code.co_qualname}")
            self._add_patches(function.__globals__, _read_code(code)[1])
            return self._add([each for each in cells if _is_code(each) or isinstance(each, _DATA)])
        digest, loaded, names, imported = _read_code(code)
        self.text.append(digest)
        self._add((function.__defaults__, function.__kwdefaults__))
        is_own = not _is_library(home)
        if is_own:
            self.has_own_code = True
            self._add_attributes(vars(function))
            if outside := _REACH_OUTSIDE.intersection(loaded) - function.__globals__.keys() | _READS_FILES & {*names}:
                self.unreadable = f"{min(outside)}() in {function.__qualname__}"
            if "getenv" in names:
                self._add(os.environ)
        for value in cells:
            self._add_used(value, names, is_own)
        self._add_named(function.__globals__, [name for name in loaded if name not in tallies], names, is_own)
        return self._add_named(sys.modules, imported if is_own else (), names, is_own)

    def _add_named(self, space: dict[str, Any], wanted: Iterable[str], names: tuple[str, ...], is_own: bool) -> None:
        for name in wanted:
            self._lookups.append((space, name))
            if name in space:
                self._attribute = name
                self._add_used(space[name], names, is_own)

    def _add_used(self, value: Any, names: tuple[str, ...], is_own: bool) -> None:
        """A value that code uses. Of a Python module, only the attributes among the code's `names` count."""
        if isinstance(value, types.ModuleType):
            if id(value) not in self._open:
                self._open.add(id(value))
                self._add_module_members(value, names, is_own)
                self._open.remove(id(value))
        elif is_own or _is_code(value) or isinstance(value, _DATA) or type(value) in (dict, list, set):
            self._add(value)
        elif isinstance(value, GeneralInterface) and not isinstance(value, AttentionInterface):  # of experts, say
            for entries in (value._global_mapping, value._local_mapping):  # noqa: SLF001
                self._dicts.append(entries)
                self._add_patches(entries, sorted(entries))

    def _add_module_members(self, module: types.ModuleType, names: tuple[str, ...], is_own: bool) -> None:
        members = vars(module)
        if not _is_library(module.__name__):
            return self._add_named(members, names, names, is_own)
        # A library loads its parts lazily, so what it holds must count only if it is not the library's own.
        for name in filter(members.__contains__, names):
            value = members[name]
            self._lookups.append((members, name))
            if isinstance(value, types.ModuleType) and value.__name__.startswith(module.__name__):
                self._add_used(value, names, is_own)
            elif is_own and (value is torch.load or value is np.load):
                self.unreadable = f"{module.__name__}.load()"
            elif _is_patch(value) or (is_own and (name == "environ" or isinstance(value, _DATA))):
                self._add((name, value))
            elif isinstance(value, types.FunctionType | types.BuiltinFunctionType) and value.__name__ != name:
                self.text.append(f"{name} is {value.__name__}")
        return None

    def _add_patches(self, space: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self._lookups.append((space, name))
            if _is_code(space.get(name)) and _is_patch(space[name]):
                self._add((name, space[name]))

    def _is_followed(self, home: str) -> bool:
        return home in self._layer_files or not _is_library(home)


_HEAP_TYPE = 1 << 9
_DATA = (*_TEXTUAL, tuple, torch.Tensor, torch.nn.Module)


def _is_library(module_name: str) -> bool:
    """A program's own file may have the name of a library that it does not use."""
    top = str(module_name).partition(".")[0]
    if top not in _LESSER_LIBRARIES:
        return top in _LIBRARIES
    file = getattr(sys.modules.get(top), "__file__", None) or _STANDARD
    return file.startswith(_STANDARD) or "/site-packages/" in file or "/dist-packages/" in file


def _tallies(function: types.FunctionType, cells: dict[str, types.CellType]) -> set[str]:
    """Variables in which it only counts or records, as a `forward` that wraps another may."""
    values = function.__globals__ | {name: each for name, cell in cells.items() for each in gc.get_referents(cell)}
    kinds = int, float, list, dict, collections.Counter
    return {name for name in only_added_to(function.__code__) if type(values.get(name)) in kinds}


def _home(function: types.FunctionType) -> str:
    """Where it was written. Its `__module__` may have been copied from a function that it wraps."""
    return str(function.__globals__.get("__name__"))


def _is_code(value: object) -> bool:
    kinds = types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial, type
    return isinstance(value, (*kinds, property, staticmethod, classmethod)) or hasattr(type(value), "cache_info")


def _is_patch(value: Any, depth: int = 4) -> bool:
    """Whether a member of a library's class or module is, or wraps, code from elsewhere."""
    if isinstance(value, types.FunctionType):
        if not _is_library(_home(value)):
            return True
        return depth > 0 and any(_is_patch(each, depth - 1) for each in gc.get_referents(*value.__closure__ or ()))
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return _is_patch(value.__func__)
    if isinstance(value, property):
        return _is_patch(value.fget)
    kind = value if isinstance(value, type) else type(value)
    return isinstance(value, functools.partial | functools.partialmethod) or not _is_library(kind.__module__)


def _is_plain_class(cls: type) -> bool:
    """Whether it keeps nothing outside its instances' dicts."""
    is_native = not cls.__flags__ & _HEAP_TYPE or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return not is_native and not vars(cls).get("__slots__")


def _is_stand_in(cls: type) -> bool:
    return any(type(member).__module__.startswith("hal.hf.") for member in vars(cls).values())


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """The private attributes that transformers' base classes give a model, on loading or on first use."""
    members = {**vars(GenerationMixin), **vars(PreTrainedModel)}
    functions = [getattr(each, "__func__", each) for each in members.values()]
    used = (_read_code(each.__code__)[2] for each in functions if isinstance(each, types.FunctionType))
    private = {name for names in used for name in names if name.startswith("_") and not name.startswith("__")}
    lazy = {"_output_capturing_hooks_installed", "_weight_conversions", "_cache", "_hf_peft_config_loaded"}
    lazy |= {"_use_kernels"}  # a kernel that is used shows as its layer's `forward`
    methods = {name for name in private if callable(getattr(PreTrainedModel, name, members.get(name)))}
    return frozenset((private - methods - {"_modules", "_hf_hook"}) | lazy)


@functools.lru_cache(maxsize=4096)
def _read_code(code: types.CodeType) -> tuple[str, tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Its instructions without their place in a file, the globals that it loads, all its names, and its imports."""
    inner = [_read_code(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    constants = [
        sorted(map(repr, each)) if isinstance(each, frozenset) else each
        for each in code.co_consts
        if not isinstance(each, types.CodeType)
    ]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    text = repr((code.co_code, code.co_names, arguments, constants, [each[0] for each in inner]))
    instructions = list(dis.get_instructions(code))
    found = (
        {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")},
        {*code.co_names, *(each for each in constants if isinstance(each, str) and each.isidentifier())},
        {each.argval for each in instructions if each.opname == "IMPORT_NAME"},
    )
    loaded, names, imported = (tuple(sorted(own.union(*(x[i] for x in inner)))) for i, own in enumerate(found, 1))
    return text, loaded, names, imported


def _modes() -> list[object]:
    return [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]


def _matmul_precisions() -> list[str]:
    backends = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    if not hasattr(backends[1], "fp32_precision"):
        return [torch.get_float32_matmul_precision()]
    return [str(each.fp32_precision).replace("none", "ieee") for each in backends]  # type: ignore[union-attr]
