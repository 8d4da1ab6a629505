"""What the recording shows of work that is repeated or unused."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Waste:
    """The first two are shares of the forward pass."""

    # It depends on no trained weight, and treats each sample alone.
    frozen: float = 0.0
    # It would be frozen too, but for the `obstacles`.
    blocked: float = 0.0
    obstacles: tuple[str, ...] = ()
    # Whether the data set gave the same values when it was asked for a sample again.
    do_inputs_repeat: bool = True
    # The share of the backward pass that serves only weights which no optimizer holds.
    idle: float = 0.0
    idle_weights: int = 0
    # The shapes of the large embeddings that plain SGD trains.
    sparse_tables: tuple[tuple[int, ...], ...] = ()
