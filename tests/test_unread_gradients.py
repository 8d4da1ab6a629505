"""`gradients=needed` and `embeddings=sparse`, against the same loop without a recipe."""

import copy
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from hotlap.errors import Rejected
from hotlap.knobs.base import NO_EFFECT, Context
from hotlap.knobs.reuse.gradients import Embeddings, Gradients
from hotlap.knobs.settings import Settings
from hotlap.knobs.situation import Situation
from hotlap.profiling.operator_times import OperatorClock
from hotlap.runners.runner import Runner
from hotlap.trials import checks
from hotlap.trials.reference import record
from hotlap.unread import foresight, idle, watching
from hotlap.workload import Workload

NEEDED, SPARSE = {"gradients": "needed"}, {"embeddings": "sparse"}


@pytest.fixture(autouse=True)
def unpatched(monkeypatch):
    monkeypatch.setattr(idle, "mention_of_gradients", str)  # this very file has such mentions
    yield
    watching._LISTENERS.clear()
    watching.stop()
    assert "grad" not in vars(nn.Parameter)


class Loop:
    """It calls `habit(loop, moment)` before the forward pass, and after it and the backward."""

    def __init__(self, recipe, habit=lambda loop, moment: None, make=None, **options):
        torch.manual_seed(0)
        self.model = make() if make else tiny.mlp()
        trained = self.model if make else self.model[2]
        self.optimizer = torch.optim.SGD(trained.parameters(), lr=0.1, **options)
        self.said, self.seen, self.steps = [], [], 0
        context = Context("train", torch.device("cpu"), Path())
        context.on_fall_back = lambda _, message: self.said.append(message)
        self.settings = Settings(recipe, context)
        habit(self, "start")
        self.settings.on_process()
        self.settings.on_model(self.model)
        self.settings.on_optimizer(self.optimizer)
        for self.steps in range(6):
            self.inputs = torch.randint(6, (4, 8)) if make else torch.randn(4, 8)
            habit(self, "before")
            self.optimizer.zero_grad()
            self.loss = self.model(self.inputs).square().mean()
            habit(self, "forward")
            self.loss.backward()
            habit(self, "backward")
            self.optimizer.step()
        self.effect = next(iter(self.settings.read_back().values()), "")


def agreeing(recipe, *args, **options):
    plain, ours = Loop({}, *args, **options), Loop(recipe, *args, **options)
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict())
    torch.testing.assert_close(ours.seen, plain.seen)
    return ours


def at(moment, action, step=None):
    def habit(loop, now):
        if now == moment and step in (None, loop.steps):
            action(loop)

    return habit


def test_the_backbone_gets_no_more_gradients():
    def note(loop):
        sums.append(float(watching.GRADIENT.__get__(loop.model[0].weight).sum()))

    sums = []
    loop = agreeing(NEEDED, at("backward", note))
    assert len(set(sums[:6])) == 6 and set(sums[6:]) == {sums[0]}
    assert loop.effect == "the gradients of 2 weights were skipped" and not loop.said
    assert all(weight.requires_grad for weight in loop.model.parameters())


def clip(loop):
    loop.seen.append(nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01))


def read(loop):
    loop.seen.append(loop.model[0].weight.grad.clone())


@pytest.mark.parametrize("action", [clip, read])
def test_it_stands_down_for_a_reader(action):
    loop = agreeing(NEEDED, at("backward", action))
    assert len(loop.said) == 1 and "reads the gradient of `0.weight`" in loop.effect


def test_clipping_the_head_alone_is_no_obstacle():
    habit = at("backward", lambda loop: nn.utils.clip_grad_norm_(loop.model[2].parameters(), 0.01))
    assert "were skipped" in agreeing(NEEDED, habit).effect


def hook_on_activation(loop):
    def watch(module, args, output):
        output.register_hook(loop.seen.append)

    loop.model[0].register_forward_hook(watch)


HOOKS = {
    "weight": lambda loop: loop.model[0].weight.register_hook(loop.seen.append),
    "accumulation": lambda loop: loop.model[0].bias.register_post_accumulate_grad_hook(
        lambda _: loop.seen.append(torch.ones(1))
    ),
    "activation": hook_on_activation,
    "module": lambda loop: loop.model[1].register_full_backward_hook(
        lambda _, __, out: loop.seen.append(out)
    ),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_hooks_that_come_later_are_called(kind):
    assert len(agreeing(NEEDED, at("before", HOOKS[kind], step=3)).seen) == 3


def add_group(loop):
    loop.optimizer.add_param_group({"params": loop.model[0].parameters()})


def new_optimizer(loop):
    loop.optimizer = torch.optim.Adam(loop.model.parameters())


@pytest.mark.parametrize("action", [add_group, new_optimizer])
def test_the_backbone_joins_an_optimizer_later(action):
    assert not agreeing(NEEDED, at("before", action, step=3)).said


def test_another_network_whose_optimizer_steps_rarely():
    def habit(loop, moment):
        if moment == "start":
            loop.other = torch.optim.SGD(loop.model[0].parameters(), lr=0.1)
        if moment == "backward" and loop.steps == 4:
            loop.other.step()

    assert agreeing(NEEDED, habit).effect.startswith(NO_EFFECT)


def test_autograd_grad_and_the_gradients_of_inputs():
    def habit(loop, moment):
        if moment == "before":
            loop.inputs.requires_grad_()
        if moment == "forward":
            loop.seen += torch.autograd.grad(loop.loss, loop.model[0].weight, retain_graph=True)
        if moment == "backward":
            loop.seen.append(loop.inputs.grad)

    assert "were skipped" in agreeing(NEEDED, habit).effect


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    def wrap(loop):
        head = loop.model[2].forward
        loop.model[2].forward = lambda x: checkpoint(head, x, use_reentrant=reentrant)

    agreeing(NEEDED, at("start", wrap))


def test_ranks_keep_every_gradient(tmp_path):
    def wrap(loop):
        loop.model = nn.parallel.DistributedDataParallel(loop.model)

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert "distributed" in agreeing(NEEDED, at("start", wrap)).effect
    finally:
        torch.distributed.destroy_process_group()


def test_a_late_reader_is_foreseen_from_the_source(monkeypatch):
    monkeypatch.setattr(idle, "mention_of_gradients", foresight.mention_of_gradients)
    assert "may read them later" in agreeing(NEEDED, at("backward", read, step=4)).effect


def test_a_late_reader_that_was_not_foreseen_is_reported_and_fails_the_check():
    loop = Loop(NEEDED, at("backward", read, step=4))
    assert len(loop.said) == 1 and "lacks the backward passes" in loop.said[0]
    with pytest.raises(Rejected, match="lacks"):
        loop.settings.knobs[0].check()


def head_only(model):
    optimizer = torch.optim.SGD(model[-1].parameters(), lr=0.1)
    return Workload(model, tiny.batches(tiny.images()), F.cross_entropy, optimizer)


def test_the_check_excuses_only_idle_gradients(tmp_path, monkeypatch):
    model = tiny.convnet()
    plain = Runner(head_only(copy.deepcopy(model)), {}, "train", tmp_path)
    reference = record(plain, tmp_path / "reference", False, True, lambda *_: None)
    runner = Runner(head_only(model), NEEDED, "train", tmp_path)
    assert "match" in checks.check_exact(runner, reference, lambda *_: None, NEEDED)
    assert "6 weights" in runner.settings.read_back()["gradients"]

    monkeypatch.setattr(idle.IdleGradients, "_held", lambda _: {id(model[-1].bias)})
    reference.restore(runner)
    with pytest.warns(match="lacks"), pytest.raises(Rejected, match=r"7\.weight"):
        checks.check_exact(runner, reference, lambda *_: None, NEEDED)


def embedder():
    return nn.Sequential(nn.Embedding(500, 4, padding_idx=0), nn.Flatten(), nn.Linear(32, 3))


def test_plain_sgd_gets_sparse_gradients():
    loop = agreeing(SPARSE, make=embedder)
    assert watching.GRADIENT.__get__(loop.model[0].weight).is_sparse and not loop.model[0].sparse
    assert "sparse gradients" in loop.effect and not loop.said


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"weight_decay": 0.1}])
def test_momentum_and_decay_keep_them_dense(options):
    assert agreeing(SPARSE, make=embedder, **options).effect.startswith(NO_EFFECT)


def by_autograd(loop):
    loop.seen += torch.autograd.grad(loop.loss, loop.model[0].weight, retain_graph=True)


LATE = {
    "clipping": ("backward", clip),
    "reading": ("backward", read),
    "Adam": ("backward", new_optimizer),
    "decay": ("backward", lambda loop: loop.optimizer.param_groups[0].update(weight_decay=0.1)),
    "autograd.grad": ("forward", by_autograd),
    "hook": ("before", HOOKS["weight"]),
}


@pytest.mark.parametrize("kind", LATE)
def test_anyone_else_gets_a_dense_gradient(kind):
    agreeing(SPARSE, at(*LATE[kind], step=3), make=embedder)


def test_what_the_recording_shows(tmp_path, monkeypatch):
    monkeypatch.setattr(OperatorClock, "timed", lambda _, op, args, kw: (op(*args, **kw), 1.0))

    def situation(workload):
        runner = Runner(workload, {}, "train", tmp_path)
        recording = tiny.recording_of(runner)
        phases = type(recording.phases)(forward=0.3, backward=0.5, optimizer=0.2)
        recording = type(recording)(None, phases, recording.operators)
        return Situation(mode="train", recording=recording, parameters=runner.situation.parameters)

    def text(optimizer):
        data = [(torch.randint(500, (4, 8)), torch.randint(3, (4,)))]
        return situation(Workload(embedder(), data, F.cross_entropy, optimizer))

    assert Gradients.opportunities(situation(head_only(tiny.convnet())))[0].gain > 1.3
    assert Embeddings.opportunities(text(torch.optim.SGD))
    assert not Embeddings.opportunities(adam := text(torch.optim.Adam))
    assert not Gradients.opportunities(adam)


CLEARING_LAST = "opt = SGD(head)\nloss.backward()\nopt.step()\nopt.zero_grad()\n"


@pytest.mark.parametrize(
    ("source", "sign"),
    [
        (CLEARING_LAST, ""),
        (CLEARING_LAST + "opt = Adam(everything)", "line 5 of job.py has `Adam(`"),
        ("opt = SGD(head)\nopt.zero_grad()\nloss.backward()\nopt.step()\nopt = Adam(all)", ""),
        (
            "SGD(head)\no.step()\nn += 1\n# clear\no.zero_grad()\nAdam(all)",
            "line 6 of job.py has `Adam(`",
        ),
        ("SGD(head)\no.step()\nAdam(all)\nfor x in data:\n    o.zero_grad()", ""),
        ("torch.autograd.grad(y, x)  # not x.grad\nw.grad = None\nw.requires_grad", ""),
        ("if rarely:\n    log(w.grad.norm())", "line 2 of job.py has `.grad`"),
    ],
)
def test_signs_in_the_source(source, sign, tmp_path, monkeypatch):
    (path := tmp_path / "job.py").write_text(source)
    monkeypatch.setattr(foresight, "_own_files", lambda: {path})
    assert foresight.mention_of_gradients() == sign


def test_skipped_layers_free_their_activations_though_the_loss_is_kept():
    activations, losses = [], []

    def keep(loop, moment):
        if moment == "start":
            loop.model[1].register_forward_hook(
                lambda _, __, output: activations.append(StorageWeakRef(output.untyped_storage()))
            )
        losses.append(getattr(loop, "loss", None))

    assert not Loop(NEEDED, keep).effect.startswith(NO_EFFECT)
    assert len(activations) == 6 and all(each.expired() for each in activations)


def test_a_modules_older_kind_of_backward_hook_is_called():
    def hook(loop):
        loop.model[1].register_backward_hook(lambda *_: loop.seen.append(loop.steps))

    assert agreeing(NEEDED, at("start", hook)).seen == list(range(6))


def test_a_batch_that_is_filled_again_before_the_update():
    agreeing(SPARSE, at("backward", lambda loop: loop.inputs.fill_(7)), make=embedder)


@pytest.mark.parametrize("trains_from", [0, 3, 9])
def test_batch_norm_in_a_checkpoint_updates_its_statistics_again_in_the_backward_pass(trains_from):
    def habit(loop, moment):
        if moment == "start":
            loop.model[1] = norm = nn.BatchNorm1d(loop.model[0].out_features)
            forward = norm.forward
            norm.forward = lambda x: checkpoint(forward, x, use_reentrant=False)
        loop.model[1].train(loop.steps >= trains_from)

    assert ("were skipped" in agreeing(NEEDED, habit).effect) == (trains_from == 9)
