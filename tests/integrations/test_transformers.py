from contextlib import nullcontext

import pytest
import torch

from oomguard import events, oomguard

import smallcard
from harness import room, settle, squeezed
from parts import assert_same
from smallcard import card
from zoo import ZOO
from zoo.published import FLOAT32, GPT2, _language_model

transformers = pytest.importorskip("transformers")


def test_gpt2_with_uneven_padding_is_split_exactly_into_a_quarter():
    found, expected = squeezed(ZOO["gpt2"], 0.25)
    assert_same(found.outcome, expected.outcome, FLOAT32)
    assert (events()[0].plan, events()[0].exact) == ("split", True)


def test_trainer_in_half_its_memory_when_the_logits_take_over_a_fifth(tmp_path):
    pytest.importorskip("accelerate")
    vocabulary = 2048

    def train(guard, size):
        torch.manual_seed(0)
        model, batch = _language_model("GPT2", "LMHeadModel", vocabulary, samples=96, **GPT2)
        rows = [{name: column[index] for name, column in batch.items()} for index in range(96)]
        options = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 2}
        options |= {"num_train_epochs": 1, "save_strategy": "no", "report_to": [], "use_cpu": True}
        options |= {"optim": "sgd", "learning_rate": 0.5, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(str(tmp_path), **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        settle()
        before = card.live
        smallcard.reset_peak()
        with room(size), guard():
            loss = trainer.train().training_loss
        return (dict(model.state_dict()), loss), card.peak - before

    expected, peak = train(nullcontext, 10**10)
    assert 16 * 16 * vocabulary * 8 > peak / 5
    found, _ = train(oomguard, peak // 2)
    assert_same(found, expected, FLOAT32)
    assert events()[0].plan == "split"
