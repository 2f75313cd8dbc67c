"""Holding the arguments of a public function to their annotations."""

import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")

_NAMES: dict[object, str] = {
    str: "a string",
    bool: "True or False",
    os.PathLike: "a path",
    Mapping: "a dict",
    Callable: "a function",
    type: "a pydantic model class",
    **dict.fromkeys((int, float), "a number"),
    **dict.fromkeys((Iterable, Sequence), "a list"),
}


def checked(name: str, value: T, annotation: object) -> T:
    """`value`, with an iterable of strings as a list, since checking may use it up."""
    is_union = get_origin(annotation) in (Union, UnionType)
    choices = get_args(annotation) if is_union else (annotation,)
    kinds = {get_origin(choice) or choice: get_args(choice) for choice in choices}
    kind = next((each for each in kinds if _is_a(value, each)), None)
    if kind is None:
        names = (_NAMES.get(each) or f"a {each.__name__}" for each in kinds if each is not NoneType)
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(f"{name} takes {' or '.join(dict.fromkeys(names))}, not {found}")
    if kind is Mapping:
        keys, values = kinds[kind]
        for key, each in cast(Mapping[Any, Any], value).items():
            checked(f"a key of {name}", key, keys)
            checked(f"{name}[{key!r}]", each, values)
    elif kind in (Iterable, Sequence) and (inner := kinds[kind][0]) is not Any:
        numbered = enumerate(cast(Iterable[Any], value))
        return cast(T, [checked(f"{name}[{number}]", each, inner) for number, each in numbered])
    return value


def _is_a(value: object, kind: Any) -> bool:
    if kind in (int, float):
        return isinstance(value, numbers.Number) and not isinstance(value, bool)
    if kind in (Iterable, Sequence) and isinstance(value, str | bytes | Mapping):
        return False
    return kind is Any or isinstance(value, kind)
