"""No line of the user's step runs twice."""

import pytest
import torch
from torch import nn

from harness import squeezed
from parts import Step, mlp


@pytest.mark.parametrize("share", [0.95, 0.4])
@pytest.mark.parametrize("extra", [None, nn.BatchNorm1d])
def test_each_line_runs_once(extra, share):
    def make():
        model, x, lines = mlp(depth=12, extra=extra), torch.randn(256, 8), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.register_step_post_hook(lambda *_: lines.append(3))
        criterion = nn.MSELoss()
        criterion.register_forward_hook(lambda _, args, out: lines.append(len(args[0])))

        def body():
            lines.append(1)
            loss = criterion(model(x), x[:, :4])
            loss.register_hook(lambda _: lines.append(2))
            loss.backward()
            optimizer.step()
            return lines

        return Step([model], body)

    found, _ = squeezed(make, share, exact=True)
    assert found.outcome["returned"] == [1, 256, 2, 3]
