"""Having the kernel refuse writes, which needs no namespace and so works in most containers."""

import os
import struct
from collections.abc import Sequence
from pathlib import Path

from hotlap.scripts.containment.syscalls import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
# Writing, removing and making every kind of file, moving between folders, and truncating.
_WRITES = 0b111_1111_1111_0010
_FIRST_VERSION_WITH_ALL = 3


def allow_writes_only_in(folders: Sequence[Path]) -> None:
    if call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION) < _FIRST_VERSION_WITH_ALL:
        raise OSError("this kernel's Landlock lets files be truncated")
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", _WRITES), 8, 0)
    for folder in folders:
        descriptor = os.open(folder, os.O_PATH)
        rule = struct.pack("=Qi", _WRITES, descriptor)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(descriptor)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
