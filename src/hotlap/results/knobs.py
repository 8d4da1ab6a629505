"""What `hotlap knobs` lists."""

from msgspec import Struct

from hotlap.results.schema import Risk


class KnobListing(Struct, kw_only=True):
    """`unavailable` gives the reason for each value that is."""

    name: str
    summary: str
    values: list[str]
    modes: list[str]
    risk: Risk
    available: bool
    unavailable: dict[str, str]
