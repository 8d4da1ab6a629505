"""The tensor that the user's code holds in place of a result that may not be computed yet."""

import copy
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hotlap.deferred.evaluation import evaluate
from hotlap.deferred.family import Family
from hotlap.deferred.nodes import Ref
from hotlap.deferred.tape import Tape, is_in_custom_function

View = Callable[[torch.Tensor], torch.Tensor]


class Uses:
    """How often a tensor was read, itself or through a view or a copy of it."""

    # Where the gradient doesn't pass through the real tensor, and where it does.
    bypassing = direct = 0
    is_copied = False

    @property
    def count(self) -> int:
        return self.bypassing + self.direct


class Deferred(torch.Tensor):
    """It has the shape and strides of the real one, which any function without a rule gets."""

    # Takes the tape, the function and its arguments.
    dispatch: ClassVar[Callable[..., Any]]

    tape: Tape
    ref: Ref
    meta: torch.Tensor
    family: Family
    # What makes it of the family's memory, and the uses of each tensor that it was made from.
    views: tuple[View, ...]
    lineage: tuple[Uses, ...]
    # Those of the first tensor of its family.
    of_root: Uses
    _real: tuple[torch.Tensor, torch.Tensor] | None = None
    _passes_gradient_on = False

    @classmethod
    def of(
        cls, ref: Ref, meta: torch.Tensor, requires_grad: bool, family: Family | None = None
    ) -> "Deferred":
        self: Deferred = torch.Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=ref.node.device,
            requires_grad=requires_grad,
        )
        self.tape, self.ref, self.meta = ref.node.tape, ref, meta
        self.views, self.of_root = (), Uses()
        self.lineage = (self.of_root,)
        self.family = family or Family(ref, meta)
        self.family.members.append(weakref.ref(self))
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.dispatch(None, func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, where autograd has already taken this tensor for a leaf."""
        with torch._C.DisableTorchFunction():
            for each in deferred_in((args, kwargs)):
                each.pass_gradient_on()
            args, kwargs = tree_map_only(
                cls, lambda each: each.real_tensor(in_full=True).detach(), (args, kwargs or {})
            )
            return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return made_real(self, in_full=True).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(made_real(self, in_full=True), memo)

    @property
    def is_pending(self) -> bool:
        """Otherwise it has memory, which the user may have changed."""
        return self.family.tensor is None

    def used(self) -> Ref:
        for each in self.lineage:
            each.bypassing += 1
        return self.ref

    def become(self, other: "Deferred") -> None:
        """An in-place operator, on a tensor that has no view."""
        self.family.members.clear()
        self.ref, self.lineage, self.views = other.ref, other.lineage, ()
        self.of_root = other.of_root
        self.meta = torch.empty_like(self.meta)
        self.family = Family(other.ref, self.meta)
        self.family.members.append(weakref.ref(self))
        self.requires_grad = other.requires_grad

    def real_tensor(self, in_full: bool = False) -> torch.Tensor:
        family = self.family
        fill([self], in_full)
        assert family.tensor is not None
        if self._real is None or self._real[0] is not family.tensor:
            tensor = family.tensor
            with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
                for view in self.views:
                    tensor = view(tensor)
            self._real = family.tensor, tensor
            for each in self.lineage:
                if family.is_complete and each in (self.of_root, self.lineage[-1]):
                    each.direct += 1
                else:
                    each.bypassing += 1
        if is_in_custom_function() and not torch.is_grad_enabled():
            self.pass_gradient_on()
        return self._real[1]

    def is_part_with_gradient(self) -> bool:
        """Of its family, which would otherwise have a graph for each time that it is filled."""
        if self.family.is_complete or not (self.requires_grad and self.views):
            return False
        assert self.family.ref
        return bool((self.ref.needs()[1] != self.family.ref.needs()[1]).any())

    def settle(self, needs_graph: bool) -> None:
        """Its family is closed."""
        del self.ref
        if self._real and self._real[0].requires_grad and not needs_graph:
            self._real = None

    def pass_gradient_on(self) -> None:
        """Autograd knows nothing of what this tensor came from, so a second backward pass does."""
        if self.requires_grad and not self._passes_gradient_on:
            self._passes_gradient_on = True
            self.tape.hazard = "compiled code or a custom autograd function takes its tensors"
            real = self.real_tensor(in_full=True)
            self.register_hook(lambda gradient: real.backward(gradient, retain_graph=True))  # type: ignore[no-untyped-call]


def deferred_in(tree: Any) -> list[Deferred]:
    return [each for each in tree_leaves(tree) if isinstance(each, Deferred)]


def fill(tensors: Iterable[Deferred], in_full: bool = False) -> None:
    """Compute what they show, in one pass. `in_full` adds all that they are views of."""
    waiting = [each for each in tensors if not each.family.is_complete]
    needs = [(each.family.ref if in_full else each.ref).needs() for each in waiting]  # type: ignore[union-attr]
    evaluate(needs)
    for each, (_, rows) in zip(waiting, needs, strict=True):
        each.family.fill(rows)


def made_real(tree: Any, in_full: bool = False, copies: list[torch.Tensor] | None = None) -> Any:
    """With ordinary tensors in place of the deferred ones.

    Parts that need gradients are given as copies if the caller has a list for those `copies`.
    """
    with torch._C.DisableTorchFunction():
        if not (found := deferred_in(tree)):
            return tree
        parts = {id(each): each for each in found if not in_full and each.is_part_with_gradient()}
        if copies is None or not all(each.is_pending for each in parts.values()):
            fill(parts.values(), in_full=True)
            parts = {}
        evaluate([each.ref.needs() for each in parts.values()])
        fill([each for each in found if id(each) not in parts], in_full)

        def real(tensor: Deferred) -> torch.Tensor:
            if copies is None or id(tensor) not in parts:
                return tensor.real_tensor()
            with tensor.tape.own_modes(), torch.enable_grad():
                copies.append(tensor.used().dense())
            return copies[-1]

        return tree_map_only(Deferred, real, tree)
