"""Kinds of step around an ordinary model."""

import torch
import torch.nn.functional as F
from torch import nn

from parts import Step, mlp

N = 256


def _data(samples=N):
    return torch.randn(samples, 8), torch.randint(4, (samples,))


def _classify(model, samples=N):
    x, y = _data(samples)

    def body():
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss.detach()

    return Step([model], body)


def plain():
    return _classify(mlp(depth=12))


def one_wide_layer():
    """Its forward needs less memory than one operation of its backward."""
    return _classify(nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 4)))


def one_wide_linear_layer():
    return _classify(nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 4)))


def batch_norm():
    return _classify(mlp(depth=12, extra=nn.BatchNorm1d))


def batch_norm_convolutions():
    def block():
        return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), *(block() for _ in range(12)), *head)
    x, y = torch.randn(16, 1, 8, 8), torch.randint(4, (16,))
    return Step([model], lambda: F.cross_entropy(model(x), y).backward())


def full_optimizer_step():
    model, (x, y) = mlp(), _data()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def body():
        optimizer.zero_grad()
        nn.CrossEntropyLoss()(model(x), y).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        schedule.step()
        return norm, optimizer.param_groups[0]["lr"]

    return Step([model], body)


def contrastive_loss_over_two_calls():
    model, x = mlp(width=64, depth=10), torch.randn(2, 48, 8)

    def body():
        first, second = (F.normalize(model(view), dim=1) for view in x)
        F.cross_entropy(first @ second.T * 5, torch.arange(48)).backward()

    return Step([model], body)


def two_models_in_a_chain():
    encoder, head, (x, y) = mlp(outputs=8), mlp(), _data()
    return Step([encoder, head], lambda: F.cross_entropy(head(encoder(x)), y).backward())


def two_backwards():
    model, (x, y), (other, _) = mlp(), _data(), _data()

    def body():
        F.cross_entropy(model(x), y).backward()
        model(other).square().mean().backward()

    return Step([model], body)


def retained_graph():
    model, (x, y) = mlp(), _data()

    def body():
        out = model(x)
        F.cross_entropy(out, y).backward(retain_graph=True)
        out.square().mean().backward()

    return Step([model], body)


def retained_graph_with_batch_norm():
    model, (x, y) = mlp(depth=12, extra=nn.BatchNorm1d), _data()

    def body():
        out = model(x)
        F.cross_entropy(out, y).backward(retain_graph=True)
        out.square().mean().backward()

    return Step([model], body)


def autograd_grad():
    model, (x, y) = mlp(), _data()
    x.requires_grad_()
    return Step(
        [model], lambda: torch.autograd.grad(F.cross_entropy(model(x), y), [x, *model.parameters()])
    )


def gradient_of_the_input():
    model, (x, y) = mlp(), _data()
    return Step([model], lambda: F.cross_entropy(model(x), y).backward(), [x.requires_grad_()])


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].cos()


def hooks_and_functions_in_the_loss():
    model, (x, y) = mlp(), _data()
    calls = []
    model[0].weight.register_hook(lambda gradient: gradient / gradient.norm())
    model[0].bias.register_post_accumulate_grad_hook(lambda bias: calls.append(bias.grad.sum()))

    def body():
        out = model(x)
        out.register_hook(lambda gradient: gradient - gradient.mean(0))
        F.cross_entropy(_Reverse.apply(out), y).backward()
        return calls

    return Step([model], body)


def output_edited_in_place():
    model, (x, y) = mlp(), _data()

    def body():
        out = model(x)
        out[:, 0] *= 2
        F.cross_entropy(out.add_(1).relu_(), y).backward()

    return Step([model], body)


def frozen_layers():
    model = mlp(depth=12)
    model[:4].requires_grad_(False)
    model[9].requires_grad_(False)
    return _classify(model)


def earlier_gradients():
    step = _classify(mlp(), 512)
    for parameter in step.modules[0].parameters():
        parameter.grad = torch.randn_like(parameter)
    return step


def gradients_edited_after_backward():
    model, (x, y) = mlp(), _data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def body():
        F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            parameter.grad.data.add_(0.01 * parameter.data.sign())
        optimizer.step()

    return Step([model], body)


def grad_scaler():
    model, (x, y) = mlp(), _data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu")

    def body():
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    return Step([model], body)


def cast_and_resize_before_the_model():
    first, second = mlp(inputs=16, outputs=8), mlp(inputs=16)
    images = torch.randint(255, (N, 1, 8, 8), dtype=torch.uint8)

    def prepare(size):
        return F.interpolate(images.double() / 255, size, mode="bilinear").flatten(1)

    def body():
        hidden = first(prepare((4, 4)))
        second(torch.cat([hidden, prepare((2, 4))], 1)).square().mean().backward()

    return Step([first, second], body)


def heavy_loss():
    model, (x, y) = mlp(depth=4), _data()

    def body():
        wide = model(x).repeat(1, 8)
        for _ in range(6):
            wide = (wide * 1.1).sin()
        F.cross_entropy(wide, y).backward()

    return Step([model], body)


def _validation(mode):
    model, (x, y) = mlp(width=128, depth=2, extra=nn.BatchNorm1d).eval(), _data()

    def body():
        with mode():
            out = model(x)
            return F.cross_entropy(out, y), (out.argmax(1) == y).sum()

    return Step([model], body)


def validation_under_no_grad():
    return _validation(torch.no_grad)


def validation_under_inference_mode():
    return _validation(torch.inference_mode)
