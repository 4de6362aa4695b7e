"""An extension of griffe, which would otherwise leave out a protocol's methods that consist only of overloads."""

import copy
from typing import Any

import griffe


class OverloadsAlone(griffe.Extension):
    """Makes such a method a member, with the docstrings of all its overloads."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        for name, overloads in cls.overloads.items():
            if overloads:
                method = copy.copy(overloads[0])
                method.overloads = overloads
                text = "\n\n".join(each.docstring.value for each in overloads if each.docstring)
                method.docstring = griffe.Docstring(text, parent=method) if text else None
                cls.set_member(name, method)
