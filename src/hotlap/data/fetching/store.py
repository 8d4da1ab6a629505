"""Bytes by key, for a process and its workers: in memory up to a limit, and then on disk.

A record is written whole before one number in the table points to it, and is never written again.
So readers take no lock, and a writer that fails or is killed leaves only unused space. Nothing is
evicted: where every epoch reads everything, a record that made room would be missed just as often.
"""

import os
import shutil
import struct
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from hotlap.data.fetching.shared import Numbers, SharedFile, Tally, is_for_a_worker

KEY_BYTES = 20
# The key, the length, a checksum, and the nanoseconds that computing it took.
_HEADER = struct.Struct(f"{KEY_BYTES}sQIQ")
_MEMORY, _DISK = 0, 1
# In a slot: a tag from the key, the tier, and the offset plus one.
_TIER_BIT, _TAG_SHIFT = 43, 44
_PROBES = 64
_FEWEST_SLOTS, _MOST_SLOTS, _BYTES_A_SLOT = 2**9, 2**24, 128
# The state: by tier its end and whether it is closed, then how the disk has paid.
_END, _CLOSED, _DISK_READS, _DISK_COST, _DISK_GAIN = 0, 2, 4, 5, 6
_FAIR_TRIAL = 64
# Counts in the tally.
FOUND, KEPT = 0, 1


class Store:
    def __init__(self, memory: int, folder: Path | None, tally: Tally) -> None:
        """Up to `memory` bytes, and in `folder` up to half of what is free there."""
        self.tally, self._arguments = tally, (memory, folder, tally)
        slots = min(max(memory // _BYTES_A_SLOT, _FEWEST_SLOTS), _MOST_SLOTS)
        self._table, self._state = Numbers(slots), Numbers(8)
        self._files, self._limits = [SharedFile.in_memory()], [memory - 8 * slots]
        self._writing = threading.Lock()
        if folder:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                self._limits.append(shutil.disk_usage(folder).free // 2)
                self._files.append(SharedFile.on_disk(folder))
        self._state.values[_CLOSED + _DISK] = len(self._files) == 1

    @property
    def is_full(self) -> bool:
        state = self._state.values
        return bool(state[_CLOSED + _MEMORY] and state[_CLOSED + _DISK])

    @property
    def sizes(self) -> tuple[int, int]:
        """The bytes in memory, and on disk."""
        return self._state.values[_END + _MEMORY], self._state.values[_END + _DISK]

    @property
    def room(self) -> tuple[int, int]:
        """The most bytes that it will ever have in memory, and on disk."""
        closed, (memory, disk) = self._state.values[_CLOSED : _CLOSED + 2], self.sizes
        return memory if closed[0] else self._limits[0], disk if closed[1] else self._limits[1]

    def get(self, key: bytes) -> bytes | None:
        try:
            began = time.perf_counter_ns()
            if (found := self._find(key)[1]) is None:
                return None
            tier, offset, (_, length, checksum, cost) = found
            record = os.pread(self._files[tier].descriptor, length, offset + _HEADER.size)
        except OSError:
            return None
        if len(record) != length or (tier == _DISK and zlib.crc32(record) != checksum):
            return None
        if tier == _DISK:
            self._weigh_disk(time.perf_counter_ns() - began, cost)
        return record

    def put(self, key: bytes, record: bytes, cost: int, counts: bool = True) -> None:
        """In place of any under that key, if there is room. `cost` is in nanoseconds."""
        import fcntl  # Windows has none

        if self.is_full or not self._writing.acquire(blocking=False):
            return
        try:
            with suppress(OSError):  # a process that may only read
                fcntl.lockf(self._state.file.descriptor, fcntl.LOCK_EX)
                try:
                    self.tally.add(KEPT, self._append(key, record, cost) and counts)
                finally:
                    fcntl.lockf(self._state.file.descriptor, fcntl.LOCK_UN)
        finally:
            self._writing.release()

    def _append(self, key: bytes, record: bytes, cost: int) -> bool:
        state, size = self._state.values, _HEADER.size + len(record)
        if (slot := self._find(key)[0]) is None:
            state[_CLOSED + _MEMORY] = state[_CLOSED + _DISK] = 1
            return False
        for tier, file in enumerate(self._files):
            offset = state[_END + tier]
            if state[_CLOSED + tier] or offset + size > self._limits[tier]:
                state[_CLOSED + tier] = 1
                continue
            header = _HEADER.pack(key, len(record), zlib.crc32(record) if tier else 0, cost)
            try:
                if os.pwrite(file.descriptor, header + record, offset) != size:
                    raise OSError("No space left on device")
            except OSError as error:
                state[_CLOSED + tier] = 1
                self.tally.give_way(f"keeps no more {('in memory', 'on disk')[tier]}: {error}")
                if tier == _DISK:
                    self._give_up_disk()  # the job needs the room, for its checkpoints
                continue
            state[_END + tier] = offset + size
            self._table.values[slot] = _tag(key) << _TAG_SHIFT | tier << _TIER_BIT | offset + 1
            return True
        return False

    def _find(self, key: bytes) -> tuple[int | None, tuple[int, int, tuple[Any, ...]] | None]:
        """The key's slot or a free one; and the tier, offset and header of its record."""
        table, tag = self._table.values, _tag(key)
        first = int.from_bytes(key[4:12], "little")
        for probe in range(first, first + _PROBES):
            if not (entry := table[slot := probe % len(table)]):
                return slot, None
            if entry >> _TAG_SHIFT == tag:
                tier, offset = entry >> _TIER_BIT & 1, entry % 2**_TIER_BIT - 1
                header = os.pread(self._files[tier].descriptor, _HEADER.size, offset)
                if len(header) == _HEADER.size and header.startswith(key):
                    return slot, (tier, offset, _HEADER.unpack(header))
        return None, None

    def _weigh_disk(self, spent: int, saved: int) -> None:
        state = self._state.values
        state[_DISK_READS] += 1
        state[_DISK_COST] += spent
        state[_DISK_GAIN] += saved
        if state[_DISK_READS] >= _FAIR_TRIAL and state[_DISK_COST] > state[_DISK_GAIN]:
            self.tally.give_way("stops using the disk, which is slower than computing again")
            self._give_up_disk()

    def _give_up_disk(self) -> None:
        self._state.values[_CLOSED + _DISK], self._state.values[_END + _DISK] = 1, 0
        with suppress(OSError):
            os.ftruncate(self._files[_DISK].descriptor, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        if not is_for_a_worker():
            return Store, self._arguments
        return object.__new__, (Store,), {**vars(self), "_writing": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _writing=threading.Lock())


def _tag(key: bytes) -> int:
    return int.from_bytes(key[:4], "little") % 2 ** (64 - _TAG_SHIFT)
