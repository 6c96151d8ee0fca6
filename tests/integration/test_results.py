"""Beyond its values, a result has the plain one's identity, layout and autograd history."""

import numpy as np
import pytest
import torch
from support import assert_as_plain, assert_served, auto, plain, rand, served, warm_in_background

from xpcompile import FallbackWarning, cond

pytestmark = pytest.mark.usefixtures("untimed")


def shrink(x, *, xp):
    while xp.max(x) > 1:
        x = x / 2
    return x


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
def test_a_loop_that_never_runs_returns_its_argument(array):
    fast = served(shrink, array([9.0, 1.0]), numpy="torch")
    for small in (array([0.5, 1.0]), array([np.nan, 1.0])):
        assert fast(small) is small
        assert_served(fast, array([70.0, 3.0]))


def test_a_loop_that_picks_a_row_returns_a_view():
    def first_small(rows, *, xp):
        i, row = 0, rows[0]
        while xp.max(row) > 1:
            i += 1
            row = rows[i]
        return row

    fast, rows = auto(first_small), torch.tensor([[3.0], [2.0], [1.0]])
    with pytest.warns(FallbackWarning, match="view of an argument"):
        row = warm_in_background(fast, rows)
    assert row.data_ptr() == rows[2].data_ptr()


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
def test_cond_returns_a_copy_whether_or_not_it_is_compiled(array):
    def bumped(x, *, xp):
        y = cond(xp.sum(x) > 0, lambda: x, lambda: -x)
        y += 1
        return y

    x = array([1.0, 2.0])
    served(bumped, x, numpy="torch")
    assert x.tolist() == [1, 2]


def test_a_result_from_inference_mode():
    fast = served(torch.inference_mode()(lambda x: x * 2), rand(3))
    assert assert_served(fast, rand(3)).is_inference()


def test_the_layout_of_unique_columns():
    x = torch.arange(15).reshape(3, 5)
    fast = served(lambda x: torch.unique(x, dim=1), x)
    assert fast(x).stride() == plain(fast, x).stride()


def test_the_layout_of_selected_columns():
    x, mask = np.ones((4, 6)), np.arange(6) > 1
    fast = served(lambda x, mask: x[:, mask], x, mask, numpy="torch")
    assert fast(x, mask).strides == x[:, mask].strides


def hidden_and_loss(x):
    hidden = x.tanh()
    return hidden, (hidden**2).sum()


def test_a_result_that_another_is_computed_from_gets_its_gradient():
    fast, x = auto(hidden_and_loss), rand(3).requires_grad_()
    with pytest.warns(FallbackWarning, match="computed from another"):
        hidden, loss = warm_in_background(fast, x)
    hidden.retain_grad()
    loss.backward()
    torch.testing.assert_close(hidden.grad, 2 * hidden)


def test_such_results_compile_without_gradients():
    assert_served(served(hidden_and_loss, rand(3)), rand(3))


def test_a_flag_of_torch_that_the_function_sets_and_restores():
    def product(x):
        with torch.backends.cudnn.flags(enabled=False):
            return x @ x

    with pytest.warns(FallbackWarning, match="setting of torch"):
        warm_in_background(fast := auto(product), rand(3, 3))
    assert_as_plain(fast, rand(3, 3))
