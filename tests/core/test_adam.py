import torch

from feint.core.adam import AdamW


def test_steps_are_those_of_pytorchs_optimiser():
    generator = torch.Generator().manual_seed(0)
    ours = [torch.randn(3, 4, generator=generator, requires_grad=True) for _ in range(2)]
    theirs = [parameter.detach().clone().requires_grad_() for parameter in ours]
    optimizer, reference = AdamW(), torch.optim.AdamW(theirs, 0.1, weight_decay=0.2, fused=True)
    for step in range(6):
        for parameters in (ours, theirs):
            torch.stack(parameters[: 1 + step % 2]).sin().sum().backward()  # the second has a gradient now and then
        optimizer.step(ours, 0.1, 0.2)
        reference.step()
        reference.zero_grad()
    assert all(map(torch.equal, ours, theirs, strict=True))
    assert all(parameter.grad is None for parameter in ours)
