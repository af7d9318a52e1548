"""What the user's own model and step do: state that forward changes, NaN, totals and layouts."""

import collections
import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from mmguard import GuardError, TrainGuard
from mmguard.old_torch.before_1_13 import HAS_MODES
from mmguard.training import tensor_copies
from tests.support.loops import NAN, Loop, harm, nan_gradient, without
from tests.support.records import differences


class Average:
    def __init__(self):
        self.value = torch.zeros(4)


def move(tensor, features):
    return tensor.data.lerp_(features, 0.5)


def move_array(array, features):
    array += features.numpy()
    return torch.from_numpy(array.copy())


def enqueue(queue, features):
    queue.append(features)
    return sum(queue)


# How to make each kind of state, and how forward updates it and reads it.
STATES = {
    "plain tensor": (lambda: torch.zeros(4), move),
    "frozen parameter": (lambda: nn.Parameter(torch.zeros(4), False), move),
    "trained parameter": (lambda: nn.Parameter(torch.zeros(4)), move),
    "frozen layer": (lambda: nn.Linear(1, 4).requires_grad_(False), lambda s, x: move(s.bias, x)),
    "hidden layer": (lambda: [nn.Linear(1, 4)], lambda state, x: move(state[0].bias, x)),
    "dict of tensors": (lambda: dict(a=[torch.zeros(4)]), lambda state, x: move(state["a"][0], x)),
    "helper object": (Average, lambda state, x: move(state.value, x)),
    "namespace": (lambda: SimpleNamespace(a=torch.zeros(4)), lambda state, x: move(state.a, x)),
    "array": (lambda: np.zeros(4, np.float32), move_array),
    "queue": (lambda: collections.deque(maxlen=3), enqueue),
}


class Stateful(nn.Module):
    def __init__(self, kind="plain tensor"):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.kind, self.memory = nn.Conv2d(3, 4, 1), kind, STATES[kind][0]()

    def forward(self, images):
        features = self.conv(images).mean((0, 2, 3))
        centre = STATES[self.kind][1](self.memory, features.detach())
        return (features - 0.5 * centre).square().mean()


def images(count=6, nan_at=None):
    chance = torch.Generator().manual_seed(0)
    data = [(torch.rand(2, 3, 4, 4, generator=chance),) for _ in range(count)]
    if nan_at:
        data[nan_at - 1][0][0, 0, 0, 0] = NAN
    return data


def forward(model, batch):
    return model(batch[0])


@pytest.fixture
def loop(tmp_path):
    made = []

    def make(model=None, loss=forward, optimizer=None, **settings):
        made.append(Loop(tmp_path / str(len(made)), model or Stateful(), loss, 0.1, **settings))
        if optimizer:
            made[-1].optimizer = optimizer(made[-1].model.parameters(), 0.1, momentum=0.9)
        return made[-1]

    return make


@pytest.mark.parametrize("kind", STATES)
def test_what_forward_changed_in_place_is_put_back(kind, loop):
    data = images(nan_at=4)
    guarded, clean = loop(Stateful(kind)).guarded(data), loop(Stateful(kind))
    assert guarded.codes == ["loss-nonfinite"]
    assert differences(guarded, clean.by_hand(without(data, 4))) == []
    careless = loop(Stateful(kind)).by_hand(data[:3])
    careless.loss_fn(data[3])  # as if the update alone were withheld
    assert careless.loss_fn(data[4]).isnan()


@pytest.mark.parametrize("kind", ["trained parameter", "frozen layer"])
def test_so_is_what_it_begins_to_change_after_a_warm_up(kind, loop):
    def loss(model, batch):
        return model(batch[0]) if batch[1] else model.conv(batch[0]).mean()

    data = [(batch[0], number > 4) for number, batch in enumerate(images(8, nan_at=7))]
    guarded = loop(Stateful(kind), loss).guarded(data)
    assert differences(guarded, loop(Stateful(kind), loss).by_hand(without(data, 7))) == []


class Renewing(nn.Module):
    """A hook gives it another ``part`` between steps. Its log may get a new list in each step."""

    def __init__(self, has_log):
        super().__init__()
        self.has_log = has_log
        self.first, self.log, self.slot, self.part = Stateful(), {}, nn.Identity(), None

    def forward(self, images):
        self.log["latest"] = [images.mean()] if self.has_log else None
        return self.first(images) + (self.part(self)(images) if self.part else 0)


class Leaf(nn.Module):
    pass


class Smoother(Average):
    def __call__(self, images):
        return move(self.value, images.mean()).sum()


def frozen():
    return Stateful().requires_grad_(False)


# What the place holds at first, how to put a new part there, and how forward finds it.
PARTS = {
    "a swapped module": (frozen, lambda m: setattr(m, "slot", frozen()), lambda m: m.slot),
    "a first submodule": (Leaf, lambda m: m.slot.add_module("a", frozen()), lambda m: m.slot.a),
    "a callable helper": (Leaf, lambda m: setattr(m.slot, "a", Smoother()), lambda m: m.slot.a),
    "a logged helper": (Leaf, lambda m: m.log.update(a=Smoother()), lambda m: m.log["a"]),
}


@pytest.mark.parametrize("kind", PARTS)
@pytest.mark.parametrize("has_log", [True, False])
def test_so_is_the_state_of_a_part_that_came_later(kind, has_log, loop):
    make, put, find = PARTS[kind]

    def renew(loop):
        put(loop.model)
        loop.model.part = find

    def made():
        model = Renewing(has_log)
        model.slot = make()
        return loop(model)

    data, faults = images(9, nan_at=8), {5: renew, 7: renew}
    guarded, clean = made().guarded(data, faults), made().by_hand(without(data, 8), faults)
    assert guarded.codes == ["loss-nonfinite"] and guarded.results[-1].loss == clean.losses[-1]
    careless = made().by_hand(data[:7], faults)
    careless.loss_fn(data[7])
    assert find(careless.model)(data[8][0]).isnan()


def test_a_model_that_needs_all_its_boxes_loses_one_batch_to_a_drop(loop):
    def loss(model, batch):
        return model(torch.stack(batch[0])) * torch.stack([t["boxes"] for t in batch[1]]).mean()

    boxes = [torch.tensor([[0, 0, 1, 1], [1, 1, width, 2.0]]) / 9 for width in (2, 1)]
    data = [(list(batch[0]), [dict(boxes=own) for own in boxes]) for batch in images(3)]
    guarded = loop(loss=loss, box_format="xyxy").guarded(data)
    assert [result.skipped for result in guarded.results] == [True, False, False]


def test_an_optimizer_may_keep_an_infinite_scalar(loop):
    guarded = loop()
    guarded.optimizer.state[guarded.first_conv.weight].update(least=torch.tensor(float("inf")))
    guarded.optimizer.state[guarded.first_conv.weight].update(momentum_buffer=None)
    with guarded.new_guard() as guard:
        assert guard.state_dict()


def test_a_large_tensor_has_one_copy_which_is_used_again(monkeypatch):
    monkeypatch.setattr(tensor_copies, "_LARGE", 100)
    bank = torch.arange(100.0)
    copies = tensor_copies.TensorCopies([bank, bank, torch.ones(2)])
    places = []
    for _ in range(2):
        copies.save()
        places += [value.data_ptr() for tensor, value in copies.saved() if tensor is bank]
    assert len(places) == 2 and places[0] == places[1]
    bank.fill_(NAN)
    assert [part.numel() for part in copies.digest()] == [1, 2] and copies.digest()[0].isnan()
    copies.restore()
    assert torch.equal(bank, torch.arange(100.0))


def refuse_nan(error):
    def loss(model, batch):
        features = model.conv(batch[0])
        if not (features > -1e9).all():
            raise error("the corners are in the wrong order")
        return features.square().mean()

    return loss


@pytest.mark.parametrize("error", [AssertionError, KeyError, RuntimeError])
def test_an_error_that_a_nan_caused_is_a_nan_fault(error, loop):
    data = images(nan_at=3)
    with pytest.raises(error):
        loop(loss=refuse_nan(error)).by_hand(data)
    guarded = loop(loss=refuse_nan(error)).guarded(data)
    assert guarded.codes == ["forward-numeric"]
    assert differences(guarded, loop(loss=refuse_nan(error)).by_hand(without(data, 3))) == []


def test_a_bug_beside_a_mask_and_unknown_targets_is_not_taken_for_one(loop):
    def loss(model, batch):
        unknown = torch.full((2,), NAN)
        masked = model.conv(batch[0]) + float("-inf")
        return masked.view(7) + unknown

    with pytest.raises(RuntimeError, match="invalid for input"):
        loop(loss=loss).guarded(images())


class CleaningSGD(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad.copy_(weight.grad.nan_to_num(0, 0, 0))
        super().step()


class CarelessSGD(torch.optim.SGD):
    def step(self):
        super().step()


def test_an_optimizer_that_cleans_its_gradients_gets_them(loop):
    always = dict.fromkeys(range(1, 15), nan_gradient)
    guarded = loop(optimizer=CleaningSGD).guarded(images(14), always)
    assert guarded.logged() == []
    assert differences(guarded, loop(optimizer=CleaningSGD).by_hand(images(14), always)) == []


def test_an_optimizer_of_the_users_that_does_not_is_still_guarded(loop):
    assert harm(loop(optimizer=CarelessSGD), images(), {3: nan_gradient})
    guarded = loop(optimizer=CarelessSGD).guarded(images(), {3: nan_gradient})
    assert guarded.codes == ["grad-nonfinite"]
    assert differences(guarded, loop().by_hand(without(images(), 3))) == []


@pytest.mark.parametrize("window", [1, 2])
def test_a_nan_loss_whose_gradients_are_finite_is_no_fault(window, loop):
    def loss(model, batch):
        nothing = model.conv.bias[:0]
        return forward(model, batch) + nothing.sum() / len(nothing)

    guarded, stock = (loop(loss=loss, accumulation_steps=window) for _ in range(2))
    assert guarded.guarded(images()).logged() == []
    assert differences(guarded, stock.by_hand(images())) == []


def with_copy(term, copy):
    return dict(loss_a=term, loss=copy(term))


def with_constant(term):
    zero = torch.tensor(0.0)
    return dict(objective=term + 5 * zero, loss_a=term, loss_b=zero)


def with_root(term):
    return dict(loss=term, rmse=term.sqrt())


def with_subtotal(a, b):
    first, second = (2 * b).expand(2).div(2).unbind()
    return dict(a=a, head=first + second, first=first, second=second)


TOTALS = {
    "beside its terms": lambda a, b: dict(loss=a + 2 * b, loss_a=a, loss_b=b),
    "under another name": lambda a, b: dict(a=a, b=b, objective=torch.stack([a, 2 * b]).sum()),
    "beside numbers to log": lambda a, b: dict(loss=a + 2 * b, a=a.item(), b=b.detach()),
    "that is only logged": lambda a, b: dict(a=a, b=2 * b, total_loss=(a + 2 * b).detach()),
    "of terms that were reduced again": lambda a, b: dict(loss=a + 2 * b, a=a * 1, b=b * 2),
    "in a model's output": lambda a, b: dict(
        loss=a + 2 * b, loss_dict=dict(a=a, b=b), logits=a.expand(3)
    ),
    "that is none, but a term": lambda a, b: dict(loss=a, loss_aux=2 * b),
    "that is its only term": lambda a, b: dict.fromkeys(["loss_a", "loss"], a + 2 * b),
    "that is a copy of its only term": lambda a, b: with_copy(a + 2 * b, torch.clone),
    "that is a view of its only term": lambda a, b: with_copy((a + 2 * b)[None], torch.squeeze),
    "that only logs its only term": lambda a, b: with_copy(a + 2 * b, torch.detach),
    "that is none, but a term of equal value": lambda a, b: dict(
        zip(["loss", "loss_aux"], ((a + 2 * b).expand(2) / 2).unbind())
    ),
    "that is none, but a shared placeholder": lambda a, b: dict(
        dict.fromkeys(["loss", "loss_mask"], 0 * a), loss_cls=a + 2 * b
    ),
    "that is none, beside metrics": lambda a, b: dict(a=a, b=2 * b, acc=torch.tensor(NAN), n=50),
    "beside terms that are weighted again": lambda a, b: dict(objective=a + 2 * b, a=a, b=2 * b),
    "beside one term that is weighted again": lambda a, b: dict(Loss=a + 2 * b, loss_b=2 * b),
    "beside a term that is a constant": lambda a, b: with_constant(a + 2 * b),
    "beside detached terms, under a logger's name": lambda a, b: {
        "train/loss": a + 2 * b,
        "loss_a": a.detach(),
    },
    "beside a metric that is made from it": lambda a, b: with_root(a + 2 * b),
    "beside a count named total": lambda a, b: dict(total=50, loss=a + 2 * b, loss_a=a),
    "beside a subtotal named loss": lambda a, b: dict(loss=a + b, a=a, total_loss=a + 2 * b),
    "that leaves out a term in a warm-up": lambda a, b: dict(
        dict.fromkeys(["loss", "loss_a"], a + 2 * b), loss_later=b.exp()
    ),
    "that is none, but a subtotal": lambda a, b: with_subtotal(a, b),
    "that is none, but a term named total": lambda a, b: dict(total_cls_loss=a, total_box=2 * b),
    "that is none, but a zero made from a term": lambda a, b: dict(loss=0 * a, a=a, b=2 * b),
    "that is none, but a zero made from all terms": lambda a, b: dict(a=a, b=2 * b, c=0 * (a + b)),
    "that is none, beside a zero made from it": lambda a, b: dict(loss=a, c=0 * a, b=2 * b),
    "that is none, but a term that touches another": lambda a, b: dict(
        a=a, b=2 * b + 0 * a, loss_mask=torch.tensor(0.0)
    ),
    "that is logged beside a metric": lambda a, b: dict(a=a, b=2 * b, loss=1.0, acc=50.0),
}


@pytest.mark.parametrize("name", TOTALS)
def test_a_total_is_counted_once(name, loop):
    def terms(model, batch):
        features = model.conv(batch[0])
        return features[:, 0].square().mean(), features[:, 1].abs().mean()

    def by_hand(model, batch):
        a, b = terms(model, batch)
        return a + 2 * b

    guarded = loop(loss=lambda *given: TOTALS[name](*terms(*given))).guarded(images(2))
    stock = loop(loss=by_hand).by_hand(images(2))
    assert differences(guarded, stock) == []
    assert [result.loss for result in guarded.results] == stock.losses


def beside(x, y, name, combine):
    a, b = x.mean(), y.mean()
    return {"a": a, "b": b, name: combine(a, b)}


# Each takes two tensors of losses. With True, "loss" is the total. Otherwise all are terms.
SHARING = {
    "sums beside means": (True, lambda x, y: dict(loss=x.sum() + y.sum(), a=x.mean(), b=y.mean())),
    "geometric mean": (True, lambda x, y: beside(x, y, "loss", lambda a, b: (a * b).sqrt())),
    "difference": (True, lambda x, y: beside(x, y, "loss", lambda a, b: a - 0.1 * b)),
    "penalty": (False, lambda x, y: dict(loss=(x * y).mean(), penalty=x.mean())),
    "foreground": (False, lambda x, y: dict(loss=x.mean(), fg=(x * (y > y.mean())).sum() / 9)),
    "foreground of a sum": (
        False,
        lambda x, y: dict(loss=x.mean() + y.mean(), fg=(x * (y > y.mean())).sum() / 9),
    ),
    "confidence": (False, lambda x, y: dict(weighted=(x * y).mean(), a=x.mean(), b=y.mean())),
    "margin": (False, lambda x, y: beside(x, y, "rank", lambda a, b: max(a - b + 9, 0))),
    "ratio": (False, lambda x, y: beside(x, y, "ratio", torch.div)),
}


@pytest.mark.parametrize("name", SHARING)
def test_a_term_that_shares_its_tensors_with_others(name, loop):
    has_total, make = SHARING[name]

    def terms(model, batch):
        features = model.conv(batch[0])
        return make(features[:, 0].square(), features[:, 1].abs())

    def by_hand(*given):
        found = terms(*given)
        return found["loss"] if has_total else sum(found.values())

    guarded, stock = loop(loss=terms).guarded(images(2)), loop(loss=by_hand).by_hand(images(2))
    assert differences(guarded, stock) == []


def test_a_loss_term_without_a_gradient_still_counts(loop):
    def loss(model, batch):
        return dict(a=forward(model, batch), loss_frozen=torch.tensor(5.0), acc=50.0)

    (result,) = loop(loss=loss).guarded(images(1)).results
    assert result.loss == pytest.approx(result.losses["a"] + 5) and result.losses["acc"] == 50


@pytest.mark.skipif(not HAS_MODES, reason="tracing a NaN to its operation needs torch 1.13")
@pytest.mark.parametrize("kind", ["constant", "computed"])
def test_a_nan_after_a_rise_of_the_loss_is_blamed_on_the_weights_only_if_computed(kind, loop):
    def loss(model, batch):
        images, factor, fails = batch
        value = model(images).square() + 1
        if fails:
            return value * NAN if kind == "constant" else (1e30 * value).exp() * 0
        return value * factor

    (pixels, *_), *_ = images(1)
    batches = [(pixels, 0.01, False)] * 20 + [(pixels, 1, False)] * 2 + [(pixels, 1, True)]
    steady = loop(loss=loss)
    steady.optimizer.param_groups[0]["lr"] = 1e-8
    (finding,) = steady.guarded(batches).findings
    assert finding["action"] == "skip"
    assert (finding["facts"]["blame"] == "weights") == (kind == "computed")


@pytest.mark.skipif(not HAS_MODES, reason="this torch cannot trace operations")
@pytest.mark.parametrize(
    "target, rows, blame", [(NAN, [1], "data"), (0.0, [1], "data"), (NAN, range(4), "unknown")]
)
def test_a_bad_target_after_a_rise_of_the_loss_is_not_blamed_on_the_weights(
    target, rows, blame, loop
):
    def loss(model, batch):
        pixels = torch.stack([image for image, _ in batch])
        sizes = torch.stack([labelled["size"] for _, labelled in batch])
        return (model.conv(pixels).mean((1, 2, 3)) - sizes.log()).square().mean()

    def batch(size, bad_rows=()):
        sizes = [target if row in bad_rows else size for row in range(4)]
        objects = dict(boxes=torch.tensor([[0.0, 0, 2, 2]]), labels=torch.tensor([1]))
        return [(torch.ones(3, 4, 4), dict(objects, size=torch.tensor(size))) for size in sizes]

    steady = loop(loss=loss)
    steady.optimizer.param_groups[0]["lr"] = 1e-8
    (finding,) = steady.guarded([batch(3.0)] * 20 + [batch(1e9)] * 2 + [batch(1e9, rows)]).findings
    assert finding["facts"]["blame"] == blame and "learning rate" not in finding["message"]


@pytest.mark.skipif(not HAS_MODES, reason="this torch cannot trace operations")
@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda value: value * NAN, "The weights are probably not to blame"),
        (lambda value: value / torch.zeros(()), "An operation is unsafe"),
        (lambda value: value / 0, "An operation is unsafe"),
    ],
)
def test_a_stop_for_a_fault_in_the_code_does_not_advise_a_lower_rate(spoil, cause, loop):
    def loss(model, batch):
        value = model(batch[0])
        return spoil(value) if batch[1] else value

    batches = [(pixels, step >= 5) for step, (pixels,) in enumerate(images(20))]
    with pytest.raises(GuardError, match=cause) as caught:
        loop(loss=loss).guarded(batches)
    assert caught.value.code == "skip-limit" and "learning rate" not in str(caught.value)


def test_weights_that_act_only_through_a_count_are_not_ruled_out(loop):
    def loss(model, batch):
        errors = model.conv(20 * batch[0]).square().flatten()
        positives = (errors < 1e3).nonzero()
        return (errors * (torch.ones_like(errors) / len(positives))).sum()

    diverging = loop(loss=loss)
    with pytest.raises(GuardError, match="learning rate") as caught:
        diverging.guarded(images(30))
    assert "not to blame" not in str(caught.value)


@pytest.mark.parametrize("finite_every, codes", [(999, ["guard-limited"]), (50, [])])
def test_a_loss_that_stays_nan_under_finite_gradients_is_reported(finite_every, codes, loop):
    def loss(model, batch):
        features = model.conv(batch[0])
        return dict(loss_box=features[: batch[1]].abs().mean(), loss_cls=features.square().mean())

    batches = [(pixels, int(n % finite_every == 0)) for n, (pixels,) in enumerate(images(120))]
    guarded = loop(loss=loss).guarded(batches)
    assert guarded.codes == codes and not any(result.skipped for result in guarded.results)
    assert all("nothing from loss_box" in finding["message"] for finding in guarded.findings)


def test_a_guard_whose_step_is_never_called_says_so(loop):
    unused, used = loop().guarded([]), loop().guarded(images(1))
    assert unused.codes == ["guard-limited"] and "step" in unused.logged()[0]
    assert used.logged() == []


@pytest.mark.parametrize("given", [dict(box_format="xyxy"), dict(num_classes=3)], ids=str)
def test_targets_that_were_described_but_cannot_be_read(given, loop):
    guarded = loop(**given).guarded(images(3))
    assert guarded.codes == ["guard-limited"] and next(iter(given)) in guarded.logged()[0]


def test_hugging_faces_batches(loop):
    def loss(model, batch):
        seen.append([{key: len(value) for key, value in t.items()} for t in batch["labels"]])
        return model(batch["pixel_values"])

    boxes = torch.tensor([[0.8, 0.8, 0.1, 0.1], [0.5, 0.5, 0.2, 0.2], [0.5, 0.5, -0.2, 0.2]])
    target = dict(boxes=boxes, class_labels=torch.tensor([0, 7, 1]), area=torch.ones(3))
    target = collections.UserDict(target, size=torch.tensor([4, 4]), image_id=torch.tensor([5]))
    pixels, seen = images(1)[0][0], []
    batch = dict(pixel_values=pixels, pixel_mask=torch.ones(2, 4, 4))
    batch.update(labels=[copy.copy(target), target])
    guarded = loop(loss=loss, box_format="cxcywh", num_classes=3)
    with guarded.new_guard() as guard:
        assert not guard.step(guarded.loss_fn, batch).skipped
    assert seen == [[dict(boxes=1, class_labels=1, area=1, size=2, image_id=1)] * 2]
    assert set(guarded.codes) == {"label-range", "box-inverted"} and len(target["boxes"]) == 3


def test_a_skip_leaves_no_nan_for_an_optimizer_that_the_guard_does_not_know(tmp_path):
    model, centre = nn.Linear(2, 1), nn.Parameter(torch.zeros(1))
    other = torch.optim.SGD([centre], 0.1)

    def loss_fn(batch):
        return (model(batch) - centre).square().mean()

    with TrainGuard(model, torch.optim.SGD(model.parameters(), 0.1), tmp_path) as guard:
        for value in (1.0, NAN, 1.0):
            if guard.step(loss_fn, torch.full((4, 2), value)).stepped:
                other.step()
                other.zero_grad()
    assert centre.isfinite().all() and centre.abs().item() > 0
    loss_fn(torch.full((4, 2), NAN)).backward()  # what the skipped backward pass had left
    assert centre.grad.isnan().all()


@pytest.mark.torch_new
@pytest.mark.skipif(
    not hasattr(getattr(torch, "amp", None), "GradScaler"), reason="needs torch 2.3: make test-new"
)
def test_a_large_loss_gets_the_scale_under_1_that_it_needs(tmp_path):
    torch.manual_seed(0)
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")

    def loss_fn(batch):
        with torch.autocast("cpu", torch.float16):
            return nn.functional.mse_loss(model(batch), torch.full((4, 1), 6e4))

    optimizer = torch.optim.Adam(model.parameters())
    with TrainGuard(model, optimizer, tmp_path, scaler=scaler) as guard:
        results = [guard.step(loss_fn, torch.full((4, 2), 30.0)) for _ in range(40)]
    assert scaler.get_scale() < 0.1 and not any(result.skipped for result in results)
