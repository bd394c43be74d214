"""Models that a careless split or a careless second run would get wrong."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from parts import Step, mlp

N = 192
_GLOBAL_LOSSES = []


class Custom(nn.Module):
    """A deep stack in two halves, and a forward that is passed in."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.first, self.second, self.run = mlp(depth=6, outputs=8), mlp(depth=6), forward
        for name, part in parts.items():
            (self.register_buffer if type(part) is torch.Tensor else self.__setattr__)(name, part)

    def forward(self, *args):
        return self.run(self, *args)


def _step(model, *args, extra=lambda: 0, steps=1):
    """The loss couples all samples, so a piece in the wrong place shows."""

    def body():
        for _ in range(steps):
            out = model(*args)
            loss = (out.logsumexp(0).square().mean() if out.dim() else out) + extra()
            loss.backward()
        return loss.detach()

    return Step([model], body)


def _between(middle, *args, extra=None, **parts):
    model = Custom(lambda m, x, *rest: m.second(middle(m, m.first(x), *rest)), **parts)
    return _step(model, torch.randn(N, 8), *args, extra=lambda: extra(model) if extra else 0)


# Ambiguous shapes


def _encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 32, dropout=0.0, **options)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)


def sequence_first():
    return _step(_encoder(), torch.randn(10, 24, 8))


def sequence_and_mask_as_long_as_the_batch():
    padding = torch.arange(16) > torch.randint(4, 16, (16, 1))
    causal = torch.ones(16, 16, dtype=torch.bool).triu(1)
    return _step(_encoder(), torch.randn(16, 16, 8), causal, padding)


def batch_first_with_a_mask_as_long_as_the_batch():
    return _step(_encoder(batch_first=True), torch.randn(16, 16, 8), torch.randn(16, 16))


def recurrent_hidden_state():
    model = nn.LSTM(8, 8, num_layers=2, batch_first=True)
    x, state = torch.randn(48, 12, 8), [torch.randn(2, 48, 8, requires_grad=True) for _ in "hc"]

    def body():
        out, (hidden, cell) = model(x, tuple(state))
        (out.mean(1).logsumexp(0).sum() + (hidden * cell).mean()).backward()

    return Step([model], body, state)


def hidden_state_on_the_module():
    def forward(model, x):
        model.hidden = model.first(x + model.hidden).detach()
        return model.second(model.first(x) * model.hidden)

    model = Custom(forward)
    model.hidden = torch.zeros(N, 8)
    return _step(model, torch.randn(N, 8), steps=2)


def packed_sequences():
    model = nn.GRU(8, 16, num_layers=2)
    sequences = [torch.randn(4 + index % 13, 8) for index in range(48)]
    with torch.device("cpu"):  # for the lengths
        packed = rnn.pack_sequence(sequences, enforce_sorted=False)
    return Step([model], lambda: model(packed)[1].logsumexp(1).sum().backward())


# Samples that interact


def batch_statistics():
    return _between(lambda m, h: (h - h.mean(0)) / h.std(0))


def graph_with_few_edges():
    edges = torch.tensor([[150, 20, 99], [40, 170, 180]])
    return _between(lambda m, h, edges: h.index_add(0, edges[0], h[edges[1]]), edges)


def graph_with_as_many_edges_as_nodes():
    edges = torch.arange(N).repeat(2, 1)
    edges[1, -1] = 0
    return _between(lambda m, h, edges: h.index_add(0, edges[0], h[edges[1]]), edges)


def graph_whose_first_batch_has_no_edges():
    model = Custom(lambda m, x, e: m.second((h := m.first(x)).index_add(0, e[0], h[e[1]])))
    x, batches = torch.randn(N, 8), (torch.zeros(2, 0).long(), torch.tensor([[0, 1], [1, 0]]))
    return Step([model], lambda: [model(x, edges).square().sum().backward() for edges in batches])


def pyg_batch():
    pyg = pytest.importorskip("torch_geometric")
    graphs = [pyg.data.Data(torch.randn(12, 8), torch.randint(12, (2, 20))) for _ in range(16)]

    def forward(model, batch):
        hidden = model.convolution(model.first(batch.x), batch.edge_index)
        return pyg.nn.global_mean_pool(model.second(hidden), batch.batch)

    model = Custom(forward, convolution=pyg.nn.GCNConv(8, 8))
    return _step(model, pyg.data.Batch.from_data_list(graphs))


def mixing_only_in_gradients():
    return _between(lambda m, h: h + h.mean(0) - h.mean(0).detach())


def mixing_only_in_large_batches():
    return _between(lambda m, h: h - h.mean(0) if len(h) > 12 else h)


def mixing_hidden_by_zero_weights():
    gates = nn.ParameterList(torch.zeros(8) for _ in range(2))
    return _between(lambda m, h: h + m.gates[0] * h.mean(0) * (1 + m.gates[1]), gates=gates)


def position_in_the_batch():
    return _between(lambda m, h: h * (1 + torch.arange(len(h))[:, None] // 50))


def one_draw_for_the_whole_batch():
    return _between(lambda m, h: h * torch.rand(8))


def samples_shuffled_together():
    return _between(lambda m, h: h + h[torch.randperm(len(h))])


def padding_to_the_longest_sample():
    def forward(model, x, lengths):
        x = x[:, : int(lengths.max())]
        return model.second(model.first(x)).mean(1)

    model, x = Custom(forward), torch.randn(32, 8, 8)
    even, uneven = torch.full((32,), 8), torch.tensor([8] * 3 + [4] * 29)

    def body():
        for lengths in (even, uneven):
            model(x, lengths).logsumexp(0).sum().backward()

    return Step([model], body)


def contrastive_loss_inside_the_model():
    def forward(model, x):
        hidden = model.first(x)
        scores = hidden.mean(1) @ model.second(hidden).mean(1).repeat(1, 2).T
        return F.cross_entropy(scores, torch.arange(len(x)))

    return _step(Custom(forward), torch.randn(24, 8, 8))


# State and side doors


def spectral_norm():
    model = mlp(depth=12)
    nn.utils.parametrizations.spectral_norm(model[1])
    nn.utils.parametrizations.spectral_norm(model[5])
    return _step(model, torch.randn(N, 8), steps=2)


def spectral_norm_by_hook():
    model = mlp(depth=12)
    nn.utils.spectral_norm(model[3])
    return _step(model, torch.randn(N, 8), steps=2)


def running_average_in_a_buffer():
    def middle(model, hidden):
        model.average.data.lerp_(hidden.detach().mean(0), 0.1)
        return hidden - model.average

    return _between(middle, average=torch.zeros(8))


def large_queue_in_a_buffer():
    def middle(model, hidden):
        model.queue.data[:N] += hidden.detach()
        return hidden + model.queue[0]

    return _between(middle, queue=torch.zeros(2048, 8))


def momentum_encoder():
    def forward(model, x):
        for slow, fast in zip(model.slow.parameters(), model.first.parameters(), strict=True):
            slow.data = 0.5 * slow.data + 0.5 * fast.data
        return model.second(model.first(x) * model.slow(x))

    slow = mlp(depth=6, outputs=8).requires_grad_(False)
    return _step(Custom(forward, slow=slow), torch.randn(2 * N, 8))


def counters():
    def middle(model, hidden):
        model.calls += 1
        model.samples += len(hidden)
        return hidden * model.calls

    return _between(middle, calls=0, samples=0, extra=lambda m: m.calls + m.samples)


def schedule_in_a_helper_object():
    def middle(model, hidden):
        model.schedule.temperature *= 0.5
        return hidden * model.schedule.temperature

    step = _between(middle, schedule=SimpleNamespace(temperature=2.0))
    return Step(step.modules, lambda: [step.body() for _ in range(2)])


def cache_keyed_by_shape():
    def middle(model, hidden):
        if model.shape != hidden.shape:
            model.shape, model.grid = hidden.shape, hidden.new_full(hidden.shape[1:], 2.0)
        model.size = len(hidden)
        return hidden * model.grid

    step = _between(middle, shape=None, size=0, extra=lambda model: model.shape[0] + model.size)
    return Step(step.modules, lambda: [step.body() for _ in range(3)])


def features_taken_by_hooks():
    model, features = mlp(depth=12), []
    for layer in (model[2], model[20]):
        layer.register_forward_hook(lambda _, args, out: features.append(out.mean(1)))

    def extra():
        total = sum(feature.var() for feature in features)
        features.clear()
        return total

    return _step(model, torch.randn(N, 8), extra=extra, steps=2)


@dataclass
class _Collector:
    total: object = 0

    def hook(self, module, args, out):
        self.total = self.total + out.var()


def loss_summed_by_a_hook():
    model, collector = mlp(depth=12), _Collector()
    model[2].register_forward_hook(collector.hook)
    return _step(model, torch.randn(N, 8), extra=lambda: collector.total)


def auxiliary_loss_on_an_attribute():
    def middle(model, hidden):
        model.auxiliary = hidden.var()
        return hidden

    return _between(middle, extra=lambda model: model.auxiliary)


class _Reports(nn.Module):
    def forward(self, x):
        _GLOBAL_LOSSES.append(x.var())
        return x


def auxiliary_loss_in_a_global_list():
    _GLOBAL_LOSSES.clear()
    model = mlp(depth=12)
    model.insert(3, _Reports())
    return _step(model, torch.randn(N, 8), extra=lambda: sum(_GLOBAL_LOSSES))


def conditioning_set_on_the_model():
    encoder = nn.Linear(8, 8)
    step = _between(lambda model, hidden: hidden * model.context)
    model, body = step.modules[0], step.body

    def conditioned():
        model.context = encoder(torch.ones(8))
        return body()

    return Step([model, encoder], conditioned)


def tied_weights():
    model = mlp(depth=12)
    model[5].weight = model[1].weight
    model[9] = model[3]
    return _step(model, torch.randn(N, 8))


def _own_checkpointing(reentrant):
    def forward(model, x):
        hidden = checkpoint(model.first[1:5], model.first[0](x), use_reentrant=reentrant)
        return model.second(model.first[5:](hidden))

    return _step(Custom(forward), torch.randn(N, 8))


def own_checkpointing():
    return _own_checkpointing(False)


def own_reentrant_checkpointing():
    return _own_checkpointing(True)


def residual_added_in_place():
    def forward(model, x):
        hidden = model.first(x)
        hidden += model.gate(hidden)
        return model.second(hidden - hidden.mean(0))

    return _step(Custom(forward, gate=nn.Tanh()), torch.randn(N, 8))


# Several networks


def gan_with_two_optimizers():
    generator, critic = mlp(outputs=8), mlp(outputs=1, extra=nn.BatchNorm1d)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in (generator, critic)]
    noise, real = torch.randn(N, 8), torch.randn(N, 8)

    def body():
        fake = generator(noise)
        (F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
        optimizers[1].step()
        critic.requires_grad_(False)
        loss = F.softplus(-critic(fake)).mean()
        critic.requires_grad_(True)
        loss.backward()
        optimizers[0].step()

    return Step([generator, critic], body)


def frozen_teacher():
    teacher, student, x = mlp(width=128, depth=2).eval(), mlp(), torch.randn(N, 8)

    def body():
        logits = student(x)
        with torch.no_grad():
            target = teacher(x).softmax(1)
        F.cross_entropy(logits, target).backward()

    return Step([teacher, student], body)


class _Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Parameter(torch.zeros(2, base.out_features))

    def forward(self, x):
        return self.base(x) + self.down(x) @ self.up


def lora():
    model = mlp(depth=12).requires_grad_(False)
    for index in range(1, 24, 4):
        model[index] = _Lora(model[index])
    return _step(model, torch.randn(N, 8))


def one_long_sample():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return _step(nn.TransformerEncoder(layer, 8), torch.randn(1, 96, 16))


# Models that return their own loss


def _own_loss(loss):
    model = Custom(lambda m, x, y: loss(m.second(m.first(x)), y))
    x, even, uneven = torch.randn(32, 8, 8), torch.randint(1, 4, (32, 8)), torch.randint(4, (32, 8))
    uneven[8:24] = 0

    def body():
        losses = []
        for y in (even, uneven):  # what the first batch suggests must not be assumed of the second
            losses.append(model(x, y))
            losses[-1].backward()
        return [loss.detach() for loss in losses]

    return Step([model], body)


def _per_token(out, y):
    return F.cross_entropy(out.transpose(1, 2), y, reduction="none")


def own_sum():
    return _own_loss(lambda out, y: _per_token(out, y).sum())


def own_mean_over_samples():
    return _own_loss(lambda out, y: _per_token(out, y).sum(1).mean() * 0.5)


def own_mean_over_labelled_tokens():
    return _own_loss(lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten(), ignore_index=0))


def own_masked_mean():
    return _own_loss(lambda out, y: (_per_token(out, y) * (y > 0)).sum() / (y > 0).sum())


def own_masked_mean_with_a_clamped_count():
    return _own_loss(
        lambda out, y: (_per_token(out, y) * (y > 0)).sum() / max(int((y > 0).sum()), 1)
    )


def own_loss_with_class_weights():
    weights = torch.tensor([0.1, 1.0, 2.0, 5.0])
    return _own_loss(lambda out, y: F.cross_entropy(out.transpose(1, 2), y, weights))


def own_loss_of_two_different_means():
    return _own_loss(lambda out, y: _per_token(out, y)[y > 0].mean() + out.square().mean())


def own_root_of_a_mean():
    return _own_loss(lambda out, y: _per_token(out, y).mean().sqrt())


# What may also be refused, and is not


def gradient_penalty():
    model, x = mlp(outputs=1), torch.randn(N, 8, requires_grad=True)

    def body():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum(1).sub(1).square().mean().backward()

    return Step([model], body)


def forward_that_edits_its_input():
    encoder, x = nn.Linear(8, 8), torch.randn(N, 8)
    model = nn.Sequential(nn.LeakyReLU(inplace=True), mlp(depth=12))
    return Step([encoder, model], lambda: model(encoder(x)).logsumexp(0).sum().backward())


def gradient_inside_the_forward():
    def forward(model, x):
        x = x.detach().requires_grad_()
        return model.second(torch.autograd.grad(model.first(x).sum(), x, create_graph=True)[0])

    return _step(Custom(forward), torch.randn(N, 8))


def checkpointed_from_outside():
    first, second = mlp(outputs=8, extra=lambda _: nn.Dropout(0.1)), mlp(depth=16)
    x = torch.randn(N, 8, requires_grad=True)
    return Step(
        [first, second], lambda: second(checkpoint(first, x, use_reentrant=True)).sum().backward()
    )


def functional_call():
    model, x = mlp(depth=12), torch.randn(N, 8)

    def body():
        weights = {name: 2 * weight for name, weight in model.named_parameters()}
        torch.func.functional_call(model, weights, (x,)).logsumexp(0).sum().backward()

    return Step([model], body)


def transform_inside_the_forward():
    def middle(model, hidden):
        slope = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum().square()))(hidden)
        return hidden + slope - hidden.mean(0)

    return _between(middle)


def torchscript():
    step = _step(torch.jit.script(mlp(depth=12)), torch.randn(N, 8))
    for _ in range(3):  # its first runs are profiled, and round differently
        step.body()
    step.modules[0].zero_grad()
    return step


def lazy_layers():
    model = mlp(depth=12)
    model[0] = nn.LazyLinear(32)
    return _step(model, torch.randn(N, 8))


def sparse_embedding():
    model = nn.Sequential(nn.Embedding(20, 8, sparse=True), mlp(depth=12))
    step = _step(model, torch.randint(20, (N,)))
    body = step.body

    def densely():
        body()
        model[0].weight.grad = model[0].weight.grad.to_dense()

    return Step([model], densely)
