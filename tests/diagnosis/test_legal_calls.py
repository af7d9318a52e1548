"""Whatever torch allows, it allows under the checker and after it, with the same result."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mmguard import GuardError, checked_ops
from mmguard.old_torch import before_2_2
from mmguard.old_torch.before_1_13 import HAS_MODES

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]


class Marked(torch.Tensor):
    pass


class Reversed(torch.Tensor):
    def __getitem__(self, key):
        return super().__getitem__(-1 - key)


class Counting(torch.Tensor):
    """Looks functions up in a table that was made before the checker began."""

    table = dict.fromkeys([torch.gather, torch.Tensor.gather, torch.Tensor.__getitem__], 7)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return torch.tensor(cls.table.get(func, 0))


def scalars(kind=torch.Tensor):
    return [torch.tensor(value).as_subclass(kind) for value in (1, 0)]


def scalars_of_a_new_class():
    return torch.tensor(scalars(type("New", (torch.Tensor,), {})))


def scripted():
    def pick(x, i):
        loss = F.nll_loss(x, i) + F.one_hot(i, 3).sum() + F.embedding(i, x).sum()
        return torch.gather(x, 0, i[None]).sum() + x[i].index_select(0, i).sum() + loss

    return torch.jit.script(pick)(torch.eye(2), torch.tensor([1, 0]))


def scripted_module():
    return torch.jit.script(nn.Embedding.from_pretrained(torch.eye(2)))(torch.tensor([1]))


def traced():
    function = torch.jit.trace(lambda x, i: x[i], (torch.eye(3), torch.tensor([1])))
    return function(torch.eye(3), torch.tensor([2, 0]))


def saved():
    file = io.BytesIO()
    torch.save(copy.deepcopy(torch.eye(2)), file)
    return pickle.loads(pickle.dumps(torch.load(io.BytesIO(file.getvalue()))))


def assigned():
    table = torch.zeros(2, 2)
    table[scalars()[0], [0, 1]] = torch.ones(2)
    table[0] += 2
    return table


INDEX = torch.tensor([1, 0])
LEGAL = {
    "Tensor of a list": lambda: torch.Tensor([1, 2]),
    "Tensor of a tensor": lambda: torch.Tensor(torch.ones(2)),
    "Tensor of a size": lambda: torch.Tensor(2, 3).zero_(),
    "FloatTensor": lambda: torch.FloatTensor([1]),
    "Parameter": lambda: nn.Parameter(torch.ones(2)),
    "as_subclass": lambda: torch.ones(2).as_subclass(Marked),
    "subclass": lambda: Marked([1, 2])[INDEX],
    "own subscripts": lambda: torch.arange(3.0).as_subclass(Reversed)[0],
    "table of methods": lambda: torch.ones(2).as_subclass(Counting).gather(0, INDEX),
    "table of functions": lambda: torch.gather(torch.ones(2).as_subclass(Counting), 0, INDEX),
    "table of subscripts": lambda: torch.ones(2).as_subclass(Counting)[INDEX],
    "tensor of scalars": lambda: torch.tensor(scalars()),
    "Tensor of scalars": lambda: torch.Tensor(scalars()),
    "new_tensor of scalars": lambda: torch.ones(1).new_tensor([scalars(), scalars()]),
    "tensor of parameters": lambda: torch.tensor([nn.Parameter(torch.ones(()))] * 2),
    "tensor of a subclass": lambda: torch.tensor(scalars(Marked)),
    "tensor of a new class": scalars_of_a_new_class,
    "tensor of rows of one": lambda: torch.tensor([torch.ones(1), torch.zeros(1)]),
    "array of scalars": lambda: torch.from_numpy(np.array(scalars())),
    "index of scalars": lambda: torch.arange(6).reshape(2, 3)[:, scalars()],
    "size of scalars": lambda: torch.ones(scalars()),
    "assignment": assigned,
    "keywords": lambda: torch.eye(2).index_select(dim=0, index=INDEX),
    "out": lambda: torch.gather(torch.ones(2), 0, INDEX, out=torch.empty(2)),
    "sparse": lambda: torch.eye(2).to_sparse().index_select(0, INDEX).to_dense(),
    "script": scripted,
    "scripted module": scripted_module,
    "trace": traced,
    "copies": saved,
}
EXPECTED = {name: call() for name, call in LEGAL.items() if not name.startswith("script")}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", LEGAL)
def test_it_works_as_before(name, caplog):
    with checked_ops():
        inside = LEGAL[name]()
    after = LEGAL[name]()
    before = EXPECTED.get(name, after)  # TorchScript remembers what it has compiled
    for result in (inside, after):
        assert type(result) is type(before) and torch.equal(result, before)
    assert not caplog.records


def test_it_leaves_nothing_behind_and_needs_no_dispatch_mode():
    owners = torch, torch.Tensor, F, torch._C._nn
    with checked_ops():
        made_inside = type("New", (torch.Tensor,), {})
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(GuardError), checked_ops(), checked_ops():
        assert not (HAS_MODES and torch.utils._python_dispatch._get_current_dispatch_mode())
        torch.ones(1)[INDEX]
    for owner, slots in zip(owners, before):
        assert {k: id(v) for k, v in vars(owner).items()} == {k: id(v) for k, v in slots.items()}
    assert torch.tensor(scalars(made_inside)).tolist() == [1, 0]


def test_other_threads_are_checked_only_if_they_ask():
    errors = []

    def work(asks):
        try:
            with checked_ops() if asks else threading.Lock():
                torch.ones(1)[INDEX]
        except IndexError as error:
            errors.append(isinstance(error, GuardError))

    with checked_ops():
        for asks in (False, True):
            thread = threading.Thread(target=work, args=[asks])
            thread.start()
            thread.join()
        work(False)
    assert errors == [False, True, True]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_TESTED_PYTHONS", set()),
        ("_TP_AS_SEQUENCE", before_2_2._TP_AS_SEQUENCE + 8),
        ("SUBSCRIPTS", {"__getitem__": before_2_2._Slot(44, 2)}),
    ],
)
def test_on_an_unknown_interpreter_subscripts_are_left_alone(name, value, monkeypatch):
    monkeypatch.setattr(before_2_2, name, value)
    assert before_2_2.subscript_patches(lambda name: print) == []
    assert before_2_2.can_check_subscripts() == before_2_2.mode_sees_subscripts()


def test_wrapped_subscripts_would_break_legal_calls_if_their_slots_stayed():
    def make(keeps_slot):
        kind = type("Wrapped", (torch.Tensor,), {})
        kind.__getitem__ = lambda self, key: None
        del kind.__getitem__
        if not keeps_slot:
            slot = before_2_2.SUBSCRIPTS["__getitem__"]
            before_2_2._verified_pointer(kind, slot).value = None
        return torch.tensor(scalars(kind)).tolist()

    assert make(keeps_slot=False) == [1, 0]
    with pytest.raises(TypeError):
        make(keeps_slot=True)
