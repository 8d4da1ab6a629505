"""All that fetching a sample can reach, by name, and a quick test that none of it has changed.

The walk follows the attributes, globals and closures that the fetching code mentions. It takes all
attributes of a library's objects, and none of a library's globals.
"""

import argparse
import io
import itertools
import logging
import queue
import socket
import sqlite3
import subprocess
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import _lru_cache_wrapper, cached_property, partial
from multiprocessing import connection, managers, queues
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from hotlap.data.fetching.dataset import own_dataset
from hotlap.data.loaders import generators
from hotlap.data.loaders.mentions import is_library, mentions
from hotlap.data.loaders.values import (
    ARRAYS,
    CONTAINERS,
    PLAIN,
    as_array,
    bytes_of,
    content_of,
    is_bare_iterator,
    is_constant,
    is_equal,
    is_handle,
    item_at,
    items_of,
)

# What they keep changes no sample.
_BYSTANDERS = (logging.Logger, logging.Handler, threading.Condition, CodeType)
_LINES = (
    *(socket.socket, connection.Connection, managers.BaseProxy, sqlite3.Connection, sqlite3.Cursor),
    *(queue.Queue, queue.SimpleQueue, queues.Queue, queues.SimpleQueue),
    *(threading.Thread, subprocess.Popen),
)
# How callables and descriptors hold on to what they work with.
_HOLDERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
# Python and PyTorch call these without their being named.
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__next__", "__getattr__", "__call__")
_ALSO_CALLED = ("__len__", "__missing__", "__contains__", "__enter__", "forward")
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 64
_SAMPLED_ITEMS = 4
_QUICK_BYTES = 2**14
_THOROUGH_BYTES = 2**25
_THOROUGH_ITEMS = 2**18


class _Reading(NamedTuple):
    name: str
    read: Callable[[], Any]
    # A library's transforms note their last parameters on themselves, and that is no state.
    is_kept: bool
    is_attribute: bool = False


class _Names(frozenset[str]):
    """Those of an object's attributes that the code mentions."""


class Reach:
    def __init__(self, roots: Mapping[str, object]) -> None:
        self.generators: dict[str, Any] = {}
        self.files: dict[str, Any] = {}
        # Connections, queues, threads and iterators: what two processes can't both carry on with.
        self.lines: dict[str, Any] = {}
        self.arrays: dict[str, Any] = {}
        # multiprocessing's Value and Array.
        self.shared_values: dict[str, Any] = {}
        self.code: set[CodeType] = set()
        self._long: dict[str, Any] = {}
        # The items whose addresses were last summed, so that no new item can get one of those.
        self._summed: list[Any] = []
        self._is_whole, self._computes_names = True, False
        self._readings: list[_Reading] = []
        self._names = {*_ENTRIES, *_ALSO_CALLED}
        self._unmentioned: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)
        self._pending = deque((name, root, True) for name, root in roots.items())
        seen: dict[int, object] = {}
        while self._pending and len(seen) < _MOST_OBJECTS:
            name, found, is_users = self._pending.popleft()
            try:
                if not isinstance(found, PLAIN + _BYSTANDERS) and id(found) not in seen:
                    seen[id(found)] = found
                    self._visit(name, found, is_users)
            except Exception:  # a dead proxy, say, raises when it is so much as looked at
                self._is_whole = False
        self._is_whole &= not self._pending
        self.accept()

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Reach":
        return cls({"dataset": own_dataset(loader.dataset), "collate_fn": loader.collate_fn})

    def accept(self) -> None:
        """Take things as they are now."""
        self._values = [reading.read() for reading in self._readings]

    def changed(self, by_fetching: bool = False) -> str | None:
        """The name of something that has changed. It is quick, and only samples what is large."""
        for reading, before in zip(self._readings, self._values, strict=True):
            if (now := reading.read()) is before or is_equal(now, before):
                continue
            if isinstance(now, _Names):
                if now != before and not by_fetching:
                    return f"{reading.name}.{min(now ^ before)}"
                continue
            opened = reading.is_attribute and before is None and is_handle(now)
            if not by_fetching or (reading.is_kept and not opened):
                return reading.name
        return None

    def contents(self) -> tuple[dict[str, int], bool]:
        """Checksums of what `changed` only samples, and whether the two together see everything."""
        sums, room, is_whole = {}, _THOROUGH_BYTES, self._is_whole
        long, summed = list(self._long.items()), list[Any]()
        for name, found in self.arrays.items():
            array = as_array(found)
            if array is None or array.nbytes > room:
                is_whole = False
            else:
                sums[name], room = zlib.crc32(array.tobytes()), room - array.nbytes
                if array.dtype == object:  # its bytes are only addresses
                    long.append((name, array.ravel()))
        for name, found in long:
            items = list(itertools.islice(items_of(found), _THOROUGH_ITEMS))
            keys = list(itertools.islice(found, _THOROUGH_ITEMS)) if isinstance(found, dict) else []
            sums[name] = hash((sums.get(name), *map(id, items), *map(id, keys)))
            summed += items, keys
            is_whole &= len(items) == len(found) and all(map(is_constant, items))
        self._summed = summed
        return sums, is_whole

    def _visit(self, name: str, found: Any, is_users: bool) -> None:
        if generators.is_generator(found):
            if generators.is_private(found):
                _add(self.generators, name, found)
        elif isinstance(found, ARRAYS):
            self._visit_array(name, found, is_users)
        elif isinstance(found, io.IOBase):
            _add(self.files, name, found)
        elif isinstance(found, _LINES) or is_bare_iterator(found):
            _add(self.lines, name, found)
        elif isinstance(found, FunctionType):
            self._visit_function(found)
        elif isinstance(found, _lru_cache_wrapper):
            self._readings.append(_Reading(name, lambda: found.cache_info().misses, True))
            self._pending.append((name, found.__wrapped__, is_users))
        elif isinstance(found, ModuleType):
            if not is_library(found.__name__):
                self._visit_namespace(name, vars(found), True)
        elif isinstance(found, type):
            for kind in found.__mro__:
                if kind.__module__ != "builtins":
                    is_own = not is_library(kind.__module__)
                    self._visit_namespace(kind.__name__, vars(kind), is_own)
        elif type(found) in _HOLDERS:
            self._pending += ((name, getattr(found, p), is_users) for p in _HOLDERS[type(found)])
        else:
            if isinstance(found, CONTAINERS):
                self._visit_items(name, found, is_users)
            if type(found) not in CONTAINERS:
                self._visit_object(name, found)

    def _visit_array(self, name: str, found: Any, is_users: bool) -> None:
        if isinstance(found, np.memmap) and not found.flags.writeable:
            return
        _add(self.arrays, name, found)
        if isinstance(found, torch.Tensor) and not found.is_inference():
            self._readings.append(_Reading(name, lambda: found._version, is_users))
        if (array := as_array(found)) is not None and array.nbytes <= _QUICK_BYTES:
            # A view can't be kept, since a tensor's memory may move.
            self._readings.append(_Reading(name, partial(bytes_of, found), is_users))

    def _visit_function(self, function: FunctionType) -> None:
        module, code = function.__globals__.get("__name__"), function.__code__
        used, is_users = mentions(code), not is_library(module)
        self._computes_names |= is_users and not used.variables.isdisjoint({"getattr", "vars"})
        for name in list(self._unmentioned) if self._computes_names else used.attributes:
            for follow in self._unmentioned.pop(name, ()):
                follow()
        self._names |= used.attributes
        if is_users:
            self.code.add(code)
            for name in sorted(used.variables & function.__globals__.keys()):
                self._follow(name, partial(function.__globals__.get, name), True)
            defaults = (function.__defaults__, function.__kwdefaults__)
            self._pending += ((f"{code.co_name}'s defaults", each, True) for each in defaults)
            self._visit_namespace(code.co_name, vars(function), True)
        if not str(module).startswith("hotlap."):  # whose hooks hold the whole job
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._follow(name, partial(content_of, cell), is_users)

    def _visit_items(self, name: str, found: Any, is_users: bool) -> None:
        self._readings.append(_Reading(name, found.__len__, True))
        first = next(iter(items_of(found)), None)
        are_parts = callable(first) or isinstance(first, Dataset | io.IOBase)
        is_long = len(found) > _MOST_ITEMS and not (are_parts or generators.is_generator(first))
        count = _SAMPLED_ITEMS if is_long else len(found)
        if is_long:
            _add(self._long, name, found)
        if isinstance(found, dict):
            for key in itertools.islice(found, count):
                self._follow(f"{name}[{key!r}]", partial(dict.get, found, key), is_users)
        elif isinstance(found, set | frozenset):
            self._pending += ((name, item, is_users) for item in itertools.islice(found, count))
        else:
            for index in range(count):
                self._follow(f"{name}[{index}]", partial(item_at, found, index), is_users)

    def _visit_object(self, name: str, found: Any) -> None:
        kind = type(found)
        is_users = isinstance(found, argparse.Namespace | SimpleNamespace) or not is_library(
            kind.__module__
        )
        self._pending.append((name, kind, is_users))
        with suppress(AttributeError):
            own = object.__getattribute__(found, "__dict__")  # past any __getattr__
            if isinstance(own.get("_obj"), ARRAYS):
                _add(self.shared_values, name, found)
                is_users = True
            self._visit_namespace(name, own, is_users, all_of_it=not is_users)
            # An attribute that is set only later, such as an epoch that defaults in the class.
            self._readings.append(_Reading(name, lambda: _Names(own.keys() & self._names), False))
        for parent in kind.__mro__:
            for slot, member in vars(parent).items() if "__slots__" in vars(parent) else ():
                if isinstance(member, MemberDescriptorType):
                    self._follow(f"{name}.{slot}", partial(getattr, found, slot, None), is_users)

    def _visit_namespace(
        self, name: str, namespace: Mapping[str, Any], is_users: bool, all_of_it: bool = False
    ) -> None:
        for key in list(namespace):
            if str(key).startswith("__") and key not in (*_ENTRIES, *_ALSO_CALLED):
                continue
            follow = partial(self._follow, f"{name}.{key}", partial(namespace.get, key), is_users)
            if all_of_it or self._computes_names or key in self._names:
                follow(is_attribute=True)
            else:
                self._unmentioned[key].append(partial(follow, is_attribute=True))

    def _follow(
        self, name: str, read: Callable[[], Any], is_users: bool, is_attribute: bool = False
    ) -> None:
        found = read()
        if is_users or not isinstance(found, FunctionType):
            self._readings.append(_Reading(name, read, is_users, is_attribute))
        self._pending.append((name, found, is_users))


def _add(named: dict[str, Any], name: str, found: object) -> None:
    while name in named:
        name += "'"
    named[name] = found
