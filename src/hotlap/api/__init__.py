"""The Python face of hotlap, which joins results to reports."""

from hotlap.api.measuring import compare, export, profile, train, tune
from hotlap.api.result import Result
from hotlap.api.using import Applied, apply, load, load_workload
from hotlap.api.watching import watch
from hotlap.scripts.launch import use

__all__ = [
    "Applied",
    "Result",
    "apply",
    "compare",
    "export",
    "load",
    "load_workload",
    "profile",
    "train",
    "tune",
    "use",
    "watch",
]
