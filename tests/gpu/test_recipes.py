"""The recipes that people run, unedited, against the unguarded result."""

from functools import partial

import pytest
import torch

from oomguard import events, in_pieces, oomguard

from cards import error, peak_of, refusing, softcard
from gpu import recipes
from parts import build
from sampling import in_turn, sample

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")

RECIPES = {  # the share of its peak, and a plan that it should get
    recipes.sft_with_lora: (0.25, "overflow"),  # TRL's head has a backward of its own
    recipes.own_checkpointing: (0.3, "split"),
    recipes.own_reentrant_checkpointing: (0.3, "split"),
    recipes.sentence_training: (0.3, "recompute"),
    recipes.sentence_encoding: (0.3, "split"),
    recipes.monai_segmentation: (0.5, "offload"),  # its batch is a tensor subclass
    recipes.generation: (0.4, "overflow"),
    recipes.a_loss_that_dwarfs_the_model: (0.5, "overflow"),
    recipes.dpo_with_lora: (0.3, "overflow"),
    recipes.torchvision_detection: (0.5, "recompute"),
    recipes.whisper: (0.3, "split"),
    recipes.gan_with_a_gradient_penalty: (0.5, "recompute"),
    recipes.graph_network: (0.7, "recompute"),
}


@pytest.fixture(autouse=True)
def on_cuda(fresh_state, monkeypatch, tmp_path):
    """The recipes move tensors to the card themselves."""
    torch.set_default_dtype(torch.float32)
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # or transformers downloads compiled kernels
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def run(make):
    return build(make)()


def compare(make, size, expected):
    """Return the plans that were used, in their order."""
    with refusing(size), oomguard(exact=True, wait=0):
        found = run(make)
    difference = error(found, expected)
    plans = [event.plan for event in events() if event.plan]
    print(f"\nIn {size / 2**20:.0f} MiB: {', '.join(plans)}; the difference is {difference:.1e}")
    assert difference < 1e-3
    return plans


@pytest.mark.parametrize("recipe", sample(RECIPES, 3), ids=lambda recipe: recipe.__name__)
def test_a_recipe_is_exact_in_a_share_of_its_peak(recipe, tmp_path, monkeypatch):
    if softcard and "lora" in recipe.__name__:  # it has no Triton
        kernels = pytest.importorskip("trl.kernels.chunked_logprob")
        monkeypatch.setattr(kernels, "_TRITON_AVAILABLE", False)
    make, (share, plan) = partial(recipe, tmp_path), RECIPES[recipe]
    expected, peak = peak_of(partial(run, make))
    assert plan in "+".join(compare(make, share * peak, expected)).split("+")


@in_turn
def test_ultralytics_predicts_eight_pictures_in_a_tenth_more_than_one_needs(tmp_path):
    make = partial(recipes.ultralytics_prediction, tmp_path)
    expected = run(make)
    peak_of(partial(run, partial(make, count=1)))
    assert compare(make, 1.1 * torch.cuda.max_memory_reserved(), expected)[0].startswith("split")


def test_generation_in_pieces_needs_no_host_memory(tmp_path):
    def joined(function, prompts):
        return torch.cat(in_pieces(function, prompts, wait=0))

    expected, peak = peak_of(partial(run, partial(recipes.generation, tmp_path)))
    make = partial(recipes.generation, tmp_path, joined)
    assert set(compare(make, 0.4 * peak, expected)) == {"split"}
