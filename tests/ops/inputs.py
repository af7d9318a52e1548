"""Input for the ops, and ways to read what they give."""

import torch
from hypothesis import strategies as st

NAN, INF = float("nan"), float("inf")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

seeds = st.integers(0, 2**31)
scales = st.sampled_from([0.01, 1.0, 30.0])  # normalised, pixels, and a large scan


def valid_boxes(*shape, scale=1.0, dimensions=2):
    low = torch.rand(*shape, dimensions) * 60
    return torch.cat([low, low + 2 + torch.rand(*shape, dimensions) * 60], -1) * scale


def boxes_with_ties(count, dimensions=2):
    """Valid boxes on a small grid: many share a side, touch, or are the same."""
    low = torch.randint(3, (count, dimensions))
    return torch.cat([low, low + torch.randint(1, 4, (count, dimensions))], -1).double()


def extreme_values(dtype):
    """Any finite values of a type, and often the worst of them."""
    info = torch.finfo(dtype)
    edges = [0, 1, -1, 2, 181, 256, 1e-4, info.tiny, info.tiny * info.eps, info.max**0.5, info.max]
    return st.one_of(
        st.sampled_from(edges + [-edge for edge in edges]),
        st.integers(-3, 3),
        st.floats(-info.max, info.max),
    )


def value_and_gradient(function, pred, *args, **kwargs):
    pred = torch.as_tensor(pred)
    pred = (pred if pred.is_floating_point() else pred.float()).clone().requires_grad_()
    value = function(pred, *args, **kwargs)
    # Uneven, so that rows which were mixed up would show.
    upstream = torch.linspace(1, 0.5, value.numel()).view_as(value).to(value)
    return value.detach(), torch.autograd.grad(value, pred, upstream)[0]


def assert_same(ours, theirs, rtol=1e-4):
    """Compare values and gradients, to a tolerance relative to the largest of each."""
    for one, other in zip(ours, theirs):
        atol = rtol * 0.1 * float(other.abs().max()) + 1e-12
        torch.testing.assert_close(one.double(), other.double(), rtol=rtol, atol=atol)
