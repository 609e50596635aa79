import pytest
import torch
from mylib import Product, pair

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_forward():
    a, b = pair()
    assert torch.allclose(Product.apply(a, b), a @ b, atol=0.1)


def test_backward():
    a, b = pair()
    out = Product.apply(a, b)
    torch.testing.assert_close(out, a @ b)
    out.sum().backward()
    assert a.grad.isfinite().all()
