"""A model's forward and backward passes as two graphs, with any code running between them."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from hotlap.data.batches import Call
from hotlap.errors import HotlapError
from hotlap.graphs.blame import Blocked
from hotlap.graphs.capture import Capture, Results
from hotlap.graphs.replayer import Attempt, Replayer, Tally
from hotlap.machine import cuda_graphs, devices
from hotlap.pytorch.calls import Forward, autocast_dtype
from hotlap.pytorch.tensors import laid_out_like, leaves_of, map_tensors, tensors_in, with_tensors

Gradients = Sequence[torch.Tensor | None]


class Passes(Replayer):
    """Replays `forward`, which calls `model`, and the backward pass through it."""

    def __init__(
        self,
        forward: Forward,
        model: nn.Module,
        settings: Callable[[], Hashable],
        tally: Tally,
    ) -> None:
        """`settings` gives those of hotlap's own that can change what `forward` does."""
        super().__init__(forward, [model], devices.device_of(model), tally)
        self._model, self._settings = model, settings

    def circumstances(self) -> Hashable:
        return super().circumstances(), self._model.training, self._settings()

    def follow(self, result: Any, attempt: Attempt) -> None:
        self._on_gradients(result, attempt, lambda position: None)

    def warm_up(self, call: Call, attempt: Attempt) -> Any:
        """It is warm once a backward pass has shown which outputs the loss is made of."""
        output, state = self.plain(*call.args, **call.kwargs), attempt.state
        if attempt.is_warm:
            return output

        def note(position: int) -> None:
            if attempt.state is state:  # or it has had to start again since
                attempt.is_warm = True
                attempt.differentiated = tuple(sorted({*attempt.differentiated, position}))

        # Logits get a gradient through the model's own loss too, which their copy doesn't.
        output = map_tensors(torch.clone, output)
        self._on_gradients(output, attempt, note)
        return output

    def _on_gradients(self, output: Any, attempt: Attempt, note: Callable[[int], None]) -> None:
        """Stand down if the job goes backward in a way that one captured pass can't serve."""
        tensors, passes, state = list(tensors_in(output)), set(), attempt.state
        several = sum(tensor.requires_grad for tensor in tensors) > 1

        hooks: dict[int, Any] = {}

        def on_gradient(position: int, tensor: Callable[[], Any], _: object) -> None:
            passes.add(torch._C._current_graph_task_id())
            if len(passes) > 1 or torch.is_grad_enabled():
                self.block("the job goes backward through one call of the model more than once")
            elif several and (
                len(hooks[position]()) > 1 or getattr(tensor(), "retains_grad", False)
            ):
                self.block("the job looks at the gradient of one of the model's several outputs")
            elif state and attempt.state is state and (change := state.change()):
                self.block(f"{change}, between the forward and the backward pass")
            note(position)

        for position, tensor in enumerate(tensors):
            if tensor.grad_fn:
                hook = partial(on_gradient, position, weakref.ref(tensor))
                hooks[position] = tensor.register_hook(hook).hooks_dict_ref

    def capture(self, call: Call, attempt: Attempt) -> Capture:
        return _PassesCapture(self.plain, self._model, call, attempt, self.device)


class _PassesCapture(Capture):
    def __init__(
        self, forward: Forward, model: nn.Module, call: Call, attempt: Attempt, device: torch.device
    ) -> None:
        super().__init__(call, attempt.written, device)
        assert attempt.state
        self._forward, self._model, self._state = forward, model, attempt.state
        self._differentiated, self._autocast = attempt.differentiated, autocast_dtype(device.type)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        # The weights' own nodes in autograd belong to another stream, and carry the job's hooks.
        self._aliases = list(map(_alias, self._weights))
        self._leaves = [*tensors_in(self.call), *self._aliases]
        self._given: list[torch.Tensor] = []
        # The autograd node of the replay whose backward pass is still to come.
        self._awaited: Callable[[], Any] = lambda: None
        self._before = [tensor.clone() for tensor in self.written]
        self.rehearse()
        self._forward_graph = cuda_graphs.Graph(self._keep_and_call, device)
        torch.clear_autocast_cache()
        output = self._forward_graph.result
        self._backward_graph = cuda_graphs.Graph(
            lambda: self._fixed_gradients(output), device, after=self._forward_graph
        )
        gradients = self._backward_graph.result[len(self._leaves) - len(self._weights) :]
        for weight, alias, gradient in zip(self._weights, self._aliases, gradients, strict=True):
            if alias.data_ptr() != weight.data_ptr():
                raise Blocked("the model moves its weights during a call")
            if gradient is None and (weight._backward_hooks or weight._post_accumulate_grad_hooks):
                raise Blocked("a weight that gets no gradient has a hook")
        self._differentiable = [tensor.requires_grad for tensor in tensors_in(output)]
        self._output = self._forward_graph.result = map_tensors(torch.Tensor.detach, output)
        self._outputs = list(tensors_in(self._output))

    def is_in_use(self) -> bool:
        return self._awaited() is not None

    def run(self, call: Call) -> Any:
        self.fill(call)
        outputs = _Replayed.apply(self, *tensors_in(call), *self._weights)
        return with_tensors(self._output, outputs)

    def plain_results(self) -> Results:
        output = self._call_with(self._leaves)
        outputs = list(tensors_in(output))
        if not set(map(id, leaves_of(outputs))) <= set(map(id, self._leaves)):
            raise Blocked("the model trains a tensor that is not among its parameters")
        # A constant would give no gradient through a softmax or a norm.
        self._given = self._given or [torch.randn_like(outputs[i]) for i in self._differentiated]
        return {"outputs": outputs, "gradients": self._fixed_gradients(output)}

    def replayed_results(self) -> Results:
        self._forward_graph.replay()
        outputs = [tensor.clone() for tensor in self._outputs]
        self._backward_graph.replay()
        return {"outputs": outputs, "gradients": self._backward_graph.result}

    def forward(self, node: Any) -> tuple[torch.Tensor, ...]:
        node.random_state, node.has_run = cuda_graphs.generator(self.device).get_state(), False
        self._awaited, node.number = weakref.ref(node), self.fillings
        self._forward_graph.replay()
        # Copies, which the job may keep or change in place.
        copies = tuple(tensor.clone() for tensor in self._outputs)
        pairs = zip(copies, self._differentiable, strict=True)
        node.mark_non_differentiable(*(copy for copy, has_gradient in pairs if not has_gradient))
        node.set_materialize_grads(False)
        return copies

    def backward(self, node: Any, given: Gradients) -> Gradients:
        is_captured = _positions(given) == self._differentiated and not torch.is_grad_enabled()
        if is_captured and not node.has_run:
            node.has_run = True  # the graph reuses the activations' memory as it goes
            for fixed, position in zip(self._given, self._differentiated, strict=True):
                fixed.copy_(given[position])  # type: ignore[arg-type]
            self._backward_graph.replay()
            # Copies, since the job may keep them or add to them.
            fixed_ones = self._backward_graph.result
            found = with_tensors(fixed_ones, torch._foreach_mul(list(tensors_in(fixed_ones)), 1))
        else:
            found = self._recomputed(node, given)
        is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
        if node.number == self.fillings and not is_kept:
            self._awaited = lambda: None
        return found

    def _recomputed(self, node: Any, given: Gradients) -> Gradients:
        """Any other backward pass, as activation checkpointing does it: by running the model."""
        has_second_order = torch.is_grad_enabled()
        later = "the model has been called again" if node.number != self.fillings else None
        if change := later or self._state.change():
            raise HotlapError(f"cuda_graph can't repeat a forward pass, since {change}")
        with self.undone(), torch.enable_grad():
            _copy_all(self.written, self._before)
            cuda_graphs.generator(self.device).set_state(node.random_state)
            inputs = (
                [each.view_as(each) for each in node.tensors] if has_second_order else self._leaves
            )
            with torch.compiler.set_stance("force_eager") if has_second_order else nullcontext():
                output = self._call_with(inputs)
            return self._gradients(output, given, inputs, has_second_order)

    def _keep_and_call(self) -> Any:
        _copy_all(self._before, self.written)
        return self._call_with(self._leaves)

    def _call_with(self, tensors: Sequence[torch.Tensor]) -> Any:
        """With these in place of the inputs, and then of the weights."""
        count = len(tensors) - len(self._weights)
        call = with_tensors(self.call, tensors[:count])
        substitutes = dict(zip(map(id, self._weights), tensors[count:], strict=True))
        with (
            _with_weights(self._model, substitutes),
            torch.autocast(self.device.type, self._autocast, enabled=bool(self._autocast)),
        ):
            return self._forward(*call.args, **call.kwargs)

    def _fixed_gradients(self, output: Any) -> Gradients:
        by_position = dict(zip(self._differentiated, self._given, strict=True))
        given = [by_position.get(index) for index, _ in enumerate(tensors_in(output))]
        found = self._gradients(output, given, self._leaves)
        if any(gradient.is_sparse for gradient in tensors_in(found)):
            raise Blocked("some gradients are sparse")
        # Or autograd would copy each to its weight's layout, outside the graph.
        pairs = zip(self._leaves, found, strict=True)
        return [None if each is None else laid_out_like(leaf, each) for leaf, each in pairs]

    def _gradients(
        self, output: Any, given: Gradients, inputs: list[torch.Tensor], create_graph: bool = False
    ) -> Gradients:
        outputs, wanted = list(tensors_in(output)), [t for t in inputs if t.requires_grad]
        with torch.autocast(self.device.type, enabled=False):
            found = iter(
                torch.autograd.grad(
                    [outputs[position] for position in _positions(given)],
                    wanted,
                    list(tensors_in(given)),
                    create_graph=create_graph,
                    allow_unused=True,
                )
            )
        return [next(found) if tensor.requires_grad else None for tensor in inputs]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, capture: _PassesCapture, *tensors: torch.Tensor) -> Any:
        ctx.capture, ctx.tensors = capture, tensors
        return capture.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, *ctx.capture.backward(ctx, gradients)


@contextmanager
def _with_weights(model: nn.Module, substitutes: dict[int, torch.Tensor]) -> Iterator[None]:
    """Not `functional_call`, which leaves the substitutes in a module that has two names."""
    with ExitStack() as stack:

        def put(place: dict[str, Any], name: str, value: object) -> None:
            stack.callback(place.__setitem__, name, place[name])
            place[name] = value

        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise Blocked("the model is TorchScript")
            for name, weight in module._parameters.items():
                put(module._parameters, name, substitutes.get(id(weight), weight))
            if isinstance(module, nn.RNNBase):  # or it would notice, and move them
                flat = [substitutes.get(id(weight), weight) for weight in module._flat_weights]
                put(vars(module), "_flat_weights", flat)
                references = [None if each is None else weakref.ref(each) for each in flat]
                put(vars(module), "_flat_weight_refs", references)
        yield


def _alias(weight: torch.Tensor) -> torch.Tensor:
    if type(weight) is not nn.Parameter:
        raise Blocked(f"the model has a weight of the class {type(weight).__name__}")
    alias = nn.Parameter(weight.data)
    vars(alias).update(vars(weight))
    return alias


def _positions(gradients: Gradients) -> tuple[int, ...]:
    return tuple(index for index, gradient in enumerate(gradients) if gradient is not None)


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one kernel for each dtype."""
    for dtype in {tensor.dtype for tensor in targets}:
        into, out_of = ([t for t in each if t.dtype == dtype] for each in (targets, sources))
        torch._foreach_copy_(into, out_of)
