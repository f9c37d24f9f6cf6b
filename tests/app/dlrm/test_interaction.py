import pytest
import torch
from torchrec.models.dlrm import InteractionArch

from recplug.app.dlrm.interaction import interact


@pytest.mark.parametrize(("samples", "features"), [(5, 4), (2, 9), (3, 1), (0, 3)])
def test_values_and_gradients_are_torchrecs(samples, features):
    torch.manual_seed(0)
    inputs = torch.randn(samples, 38, requires_grad=True), torch.randn(samples, features * 38, requires_grad=True)
    ours = interact(*inputs)
    stock = InteractionArch(features)(inputs[0], inputs[1].view(samples, features, 38))
    torch.testing.assert_close(ours, stock)
    gradient = torch.randn_like(stock)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, gradient) for each in (ours, stock)), rtol=1e-5, atol=1e-5
    )
