"""Jobs whose weights, optimizer state or single results are larger than the card."""

import copy
import io
import pickle
import re
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from oomguard import OOMGuardError, _fallback, accumulate, events, oomguard
from oomguard._device.accelerator import accelerator
from oomguard._memory.host import HostCopy, finish_copies
from oomguard._memory.residents import WEIGHTS, residents
from oomguard._torch_private import drop_failed_backward
from oomguard.testing import memory_limit

from cards import (
    address,
    capacity,
    convolutions,
    error,
    flat,
    held_and,
    on_host,
    only_soft,
    peak_of,
    plans,
    refusing,
    softcard,
    workspaces,
)
from parts import build

MiB = 2**20
host = _fallback.state
pytestmark = pytest.mark.usefixtures("all_goes_back")


def wide(layers=8, width=1024):
    """4 MiB a layer, built on the host."""
    with torch.device("cpu"):
        units = ((nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
        return nn.Sequential(*(layer for unit in units for layer in unit))


def full_fine_tune():
    return wide(), lambda model: model(torch.randn(16, 1024)).square().mean()


def own_cross_entropy():
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 8192))
    words = torch.randint(100, (8, 128))
    return model, lambda model: F.cross_entropy(model(words).flatten(0, 1), words.flatten())


def segmentation():
    model = nn.Sequential(convolutions(nn.BatchNorm2d, 4, 8)[:-2], nn.Conv2d(8, 150, 1))
    x, y = torch.randn(4, 3, 96, 96), torch.randint(150, (4, 96, 96))
    return model, lambda model: F.cross_entropy(model(x), y)


class LongText(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapter, self.words = nn.Linear(32, 32), nn.Embedding(8192, 32).requires_grad_(False)

    def forward(self, text):
        logits = F.dropout(self.adapter(self.words(text).cumsum(1) / 32), 0.1) @ self.words.weight.T
        return F.cross_entropy(logits[0], text[0])


def one_long_text():
    text = torch.randint(8192, (1, 1024))
    return LongText(), lambda model: model(text)


def frozen_weights():
    model = wide(24).requires_grad_(False).insert(0, nn.Linear(8, 1024))
    return model, lambda model: model(torch.randn(16, 8)).square().mean()


class Job:
    def __init__(self, make, guard=nullcontext):
        self.guard = guard
        with guard():
            model, self.loss_of = build(make)
            self.model = model.cuda()
        self._start = self._contents()
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.weights, eps=1e-3)

    def train(self, steps=3):
        for _ in range(steps):
            with self.guard():
                self.optimizer.zero_grad()
                self.loss_of(self.model).backward()
                nn.utils.clip_grad_norm_(self.weights, 1.0)
                self.optimizer.step()
        return self

    def state(self):
        return [each for state in self.optimizer.state.values() for each in state.values()]

    def outcome(self):
        """Return how the model has changed, and the optimizer's moments."""
        change = self._contents() - self._start
        return torch.cat([change, flat(each for each in self.state() if each.dim())])

    def _contents(self):
        return flat(t for t in self.model.state_dict().values() if t.is_floating_point())


def guard(**options):
    return lambda: oomguard(wait=0, **options)


@pytest.mark.parametrize(
    "make", [full_fine_tune, own_cross_entropy, segmentation, one_long_text, frozen_weights]
)
def test_a_job_finishes_exactly_in_a_quarter_of_its_memory(make):
    expected, peak = peak_of(lambda: Job(make).train().outcome())
    with refusing(held_and(peak / 4)):
        found = Job(make, guard()).train().outcome()
    assert error(found, expected) < 1e-4
    assert any("overflow" in plan for plan in plans()) and all(each.exact for each in events())


def test_with_no_room_at_all_the_bits_are_the_same():
    expected = Job(segmentation).train(2).outcome()
    with refusing(held_and(0)):
        found = Job(segmentation, guard()).train(2).outcome()
    assert error(found, expected) <= (0 if softcard else 1e-5)


def test_the_optimizers_own_temporaries_move_its_state_and_nothing_hotter():
    expected, peak = peak_of(lambda: Job(full_fine_tune).train().outcome())
    with refusing(held_and(0.9 * peak)):
        job = Job(full_fine_tune, guard()).train()
    assert torch.equal(job.outcome(), expected)
    assert {(event.where, event.plan) for event in events()[:1]} == {
        ("optimizer.step()", "overflow")
    }
    assert 0 < sum(map(on_host, job.state())) < 16
    assert not any(on_host(weight) or on_host(weight.grad) for weight in job.weights)


def test_validation_and_accumulate_run_on_weights_that_overflow():
    def run(guard):
        job, x = Job(frozen_weights, guard), torch.randn(16, 8)
        with guard():
            accumulate(lambda x: job.model(x).square().mean(), x, wait=0)
            with torch.inference_mode():
                return flat([job.model.eval()(x), job.weights[0].grad])

    expected = run(nullcontext)
    with refusing(held_and(44 * MiB)):
        assert error(run(guard()), expected) < 1e-4


def test_inference_a_little_beyond_the_card_moves_little_and_the_first_layers():
    def run():
        model = build(lambda: wide(16, 2048)).cuda()
        with torch.no_grad():
            found = [model(torch.ones(1, 2048)).cpu() for _ in range(6)][-1]
        return found, [each.nbytes * on_host(each) for each in model.parameters() if each.dim() > 1]

    (expected, _), peak = peak_of(run)
    with refusing(held_and(0.88 * peak)), oomguard():
        found, moved = run()
    assert torch.equal(found, expected) and 0.1 * peak < sum(moved) < 0.3 * peak
    assert moved[1] and not any(moved[-4:])  # so that their copies overlap with the rest


def test_the_first_call_in_inference_mode_may_overflow():
    model, x, size = nn.Linear(8, 8192), torch.randn(1, 1, 1024, 8), held_and(4 * MiB)
    with torch.inference_mode():
        expected = model(x).cpu()
        with refusing(size), oomguard(wait=0):
            assert torch.equal(model(x).cpu(), expected)


def test_a_limit_and_the_counters_go_on_speaking_of_the_card_alone():
    limit = workspaces()[0] + held_and(44 * MiB)
    with memory_limit(limit):
        share = torch.cuda.get_per_process_memory_fraction()
        job = Job(frozen_weights, guard()).train()
        assert torch.cuda.get_per_process_memory_fraction() == share
        assert host.held > 44 * MiB and torch.cuda.memory_reserved() <= limit
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(48 * MiB, dtype=torch.uint8)
    assert any(map(on_host, job.model.parameters()))


@only_soft
def test_a_product_gets_its_weight_copied_in_and_a_settled_step_never_meets_the_driver():
    with capacity(held_and(44 * MiB)):
        job = Job(frozen_weights, guard()).train()
        job.train(4)
        copied, refusals = softcard.card.bytes_to_device, softcard.card.refusals
        job.train(1)
    moved = sum(each.nbytes for each in job.model.parameters() if on_host(each) and each.dim() > 1)
    assert softcard.card.bytes_to_device - copied >= 2 * moved > 100 * MiB
    assert softcard.card.refusals == refusals


def test_things_move_back_when_room_returns_and_the_user_is_told_once(caplog):
    expected = Job(full_fine_tune).train(24).outcome()
    job = Job(full_fine_tune, guard()).train(3)
    with capacity(held_and(4 * MiB)):
        job.train(9)
        assert any(map(on_host, job.state()))
    job.train(12)
    (told,) = [line for line in caplog.messages if "host memory holds" in line]
    assert re.search(r"MiB of optimizer state.* [\d.]+ times as long as with room", told)
    assert not any(map(on_host, (*job.state(), *job.weights))) and events()[-1].kind == "grew"
    assert error(job.outcome(), expected) < 1e-4


def test_memory_that_steps_no_longer_need_goes_back_to_the_system():
    job = Job(one_long_text, guard())
    with capacity(held_and(44 * MiB)):
        job.train(2)
    assert host.pinned > 32 * MiB
    job.loss_of = lambda model: model(torch.zeros(1, 4, dtype=torch.long))
    job.train(40)
    assert host.pinned == 0


@pytest.mark.parametrize(
    ("limit", "words"),
    [(0, "host_memory=0 forbids it"), ("24MiB", r"at least [\d.]+ MiB .* allows 24.00 MiB")],
)
def test_past_host_memory_comes_an_error_with_both_sizes(limit, words):
    most = []
    with capacity(held_and(44 * MiB)), pytest.raises(OOMGuardError, match=words):
        Job(frozen_weights, guard(host_memory=limit, on_event=lambda _: most.append(host.pinned)))
    assert max(most) <= (limit and 24 * MiB)


def test_a_leak_that_fills_the_host_is_reported():
    model, stored = nn.Linear(8, 1024), []
    with capacity(held_and(24 * MiB)), pytest.raises(OOMGuardError, match="loss.item") as caught:
        for _ in range(100):
            with oomguard(host_memory="200MiB", wait=0), torch.no_grad():
                stored.append(model(torch.ones(1024, 8)))
    assert len(stored) > 40 and "own limit" not in str(caught.value)
    del caught
    (warning,) = [event for event in events() if event.kind == "growing"]
    assert "by 4.00 MiB a step, and will fill the device within" in warning.message


def test_a_leak_beside_overflow_is_said_to_fill_the_host():
    model = nn.Linear(8, 1024)
    with refusing(held_and(24 * MiB)), oomguard(wait=0), torch.no_grad():
        stored = [torch.empty(16 * MiB)]
        stored += [model(torch.ones(1024, 8)) for _ in range(10)]
    (warning,) = [event for event in events() if event.kind == "growing"]
    assert "by 4.00 MiB a step, and is filling the host" in warning.message


def test_moved_tensors_are_saved_copied_and_trained_with_and_without_the_guard():
    expected = Job(full_fine_tune).train(3).outcome()
    with capacity(held_and(24 * MiB)):
        job, file = Job(full_fine_tune, guard()).train(2), io.BytesIO()
        with oomguard():
            torch.save(job.model.state_dict(), file)
            copies = [
                torch.load(io.BytesIO(file.getvalue())),
                copy.deepcopy(job.model.state_dict()),
            ]
    assert any(map(on_host, job.weights)) and any(map(on_host, copies[0].values()))
    copies += [pickle.loads(pickle.dumps(job.model)).state_dict()]
    for each in copies:
        torch.testing.assert_close(each, job.model.state_dict(), rtol=0, atol=0)
    job.guard = nullcontext
    assert error(job.train(1).outcome(), expected) < 1e-4


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_trains_a_model_whose_weights_and_buckets_are_larger_than_the_card(one_rank):
    def make():
        model, loss_of = full_fine_tune()
        return nn.parallel.DistributedDataParallel(model.cuda(), bucket_cap_mb=4), loss_of

    expected = Job(make).train().outcome()
    with refusing(held_and(22 * MiB)):
        job = Job(make, guard()).train()
    assert any(on_host(weight.grad) for weight in job.weights)
    assert error(job.outcome(), expected) < 1e-4


def test_fsdp2_trains_with_more_optimizer_state_than_the_card_holds(one_rank):
    fsdp = pytest.importorskip("torch.distributed.fsdp")

    def train(guard):
        with guard():
            model = build(wide).cuda()
            for block in (*model[::2], model):
                fsdp.fully_shard(block)
            optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(16, 1024)).square().mean().backward()
                optimizer.step()
        return flat(each.to_local() for each in model.parameters())

    expected = train(nullcontext)
    with refusing(held_and(42 * MiB)):
        assert error(train(guard()), expected) < 1e-7


@pytest.mark.parametrize("export", ["data_ptr", "__dlpack__", "__cuda_array_interface__", None])
def test_a_tensor_whose_address_may_be_in_use_stays(export):
    job = Job(full_fine_tune, guard()).train(1)
    kept = job.optimizer.state[job.weights[0]]["exp_avg"]
    before = address(kept)
    job.optimizer.zero_grad()
    with oomguard():
        held = getattr(kept, export) if export else torch.cuda.CUDAGraph()
        held = held() if callable(held) else held
    with refusing(held_and(0)):
        job.train(2)
    assert address(kept) == before and any(map(on_host, job.state())) == bool(export)
    del held


def test_sparse_results_and_resized_tensors_spill_too():
    values, grown = torch.arange(2.0**20), torch.ones(4)
    sparse = torch.sparse_coo_tensor(values.long()[None], values, check_invariants=False)
    with refusing(held_and(0)), oomguard():
        grown.resize_(4 * MiB)[4:] = 2
        copied = sparse.clone()
    assert on_host(grown) and grown[:8].sum() == 12
    assert torch.equal(copied._values(), values)


def test_offloaded_tensors_are_ordered_between_the_streams():
    """The computing stream is busy for long, and the copies must neither overtake it nor lag."""
    stream, x = torch.cuda.current_stream().cuda_stream, torch.zeros(64 * MiB, dtype=torch.uint8)
    HostCopy(x.untyped_storage(), stream).fetch()
    with softcard.hollow() if softcard else nullcontext():
        busy = torch.empty(8192, 8192)
        busy @ busy @ busy @ busy
    x.fill_(1)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    marks[0].record()
    stored = HostCopy(x.untyped_storage(), stream)
    finish_copies()
    marks[1].record()
    x.fill_(2)
    fetched = x.new_empty(0).set_(stored.fetch())
    marks[2].record()
    assert fetched.min() == fetched.max() == 1
    assert min(marks[0].elapsed_time(marks[1]), marks[1].elapsed_time(marks[2])) > 0.05  # ms


def test_a_forward_that_takes_addresses_keeps_those_weights_in_place():
    class Table(nn.Sequential):
        def forward(self, x):
            table[:] = table or [each.data_ptr() for each in self[0].parameters()]
            return super().forward(x)

    table, job = [], Job(lambda: (Table(*wide()), full_fine_tune()[1]), guard())
    with refusing(held_and(0)):
        job.train(4)
        with oomguard():
            assert residents.move_out(accelerator(job.weights[0].device), [WEIGHTS], 2**30)
    assert table == [address(each) for each in job.model[0].parameters()]
    assert any(map(on_host, job.weights[2:]))


def test_an_edit_of_a_weight_that_was_copied_in_is_caught_as_autograd_would():
    with refusing(held_and(44 * MiB)):
        job = Job(frozen_weights, guard()).train(1)
        weight = next(each for each in job.model.parameters() if on_host(each) and each.dim() > 1)
        with pytest.raises(RuntimeError, match="modified by an inplace"), oomguard():
            loss = job.loss_of(job.model)
            weight.mul_(2)
            loss.backward()
    del weight, loss
    drop_failed_backward(job.weights[0].device)


@only_soft
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_itself_gets_its_weights_copied_in_for_the_repeat_too(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(nn.Sequential(*list(self)[1:]), self[0](x), use_reentrant=reentrant)

    def make():
        model, loss_of = frozen_weights()
        return Checkpointed(*model), loss_of

    expected = Job(make).train().outcome()
    with refusing(held_and(84 * MiB)):
        job = Job(make, guard()).train(2)
        moved, copied = (
            sum(w.nbytes for w in job.model.parameters() if on_host(w)),
            softcard.card.bytes_to_device,
        )
        job.train(1)
    assert softcard.card.bytes_to_device - copied > 1.3 * moved > 0
    assert error(job.outcome(), expected) < 1e-5
