"""Training and inference as the popular libraries' own tutorials write them, at a small size.

Each recipe builds its model, and returns a function that runs it and gives numbers to compare.
None knows of oomguard. Dropout is off, because a split draws other masks.
"""

import numpy as np
import torch
import torch.nn.functional as F
from pytest import importorskip
from torch import nn

from cards import flat


def _steps(model, loss_of, count=2):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    before, optimizer = flat(weights), torch.optim.SGD(weights, lr=0.01)

    def run():
        for _ in range(count):
            optimizer.zero_grad()
            loss_of().backward()
            optimizer.step()
        return flat(weights) - before

    return run


def _training(trainer):
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    before = flat(weights)
    return lambda: trainer.train() and flat(weights) - before


def _arguments(kind, folder, samples, **more):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    sgd = {"optim": "sgd", "learning_rate": 0.01, "max_steps": 2}
    return kind(str(folder), per_device_train_batch_size=samples, **quiet, **sgd, **more)


def _tokenizer():
    tokenizers, transformers = map(importorskip, ("tokenizers", "transformers"))
    words = {word: index for index, word in enumerate(["pad", "end", *map(str, range(254))])}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "pad"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="pad", eos_token="end", model_max_length=512
    )


def _texts(count, length):
    rows = torch.randint(254, (count, length)).tolist()
    return [" ".join(map(str, row[: length - 7 * (index % 4)])) for index, row in enumerate(rows)]


def _table(**columns):
    return importorskip("datasets").Dataset.from_dict(columns)


def _llama(**sizes):
    transformers = importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 512, "num_hidden_layers": 2} | sizes
    tokens = {"vocab_size": 256, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, **tokens, **sizes)
    return transformers.LlamaForCausalLM(config).cuda()


def sft_with_lora(folder):
    trl, peft = map(importorskip, ("trl", "peft"))
    trainer = trl.SFTTrainer(
        _llama(),
        _arguments(trl.SFTConfig, folder, 16, bf16=False),
        train_dataset=_table(text=_texts(32, 127)),
        processing_class=_tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    return _training(trainer)


def dpo_with_lora(folder):
    trl, peft = map(importorskip, ("trl", "peft"))
    prompts = [f"{text} " for text in _texts(16, 32)]
    trainer = trl.DPOTrainer(
        _llama(),
        args=_arguments(trl.DPOConfig, folder, 8, bf16=False),
        train_dataset=_table(prompt=prompts, chosen=_texts(16, 128), rejected=_texts(16, 128)),
        processing_class=_tokenizer(),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )
    return _training(trainer)


def _checkpointed(reentrant):
    model, words = _llama(use_cache=False).train(), torch.randint(256, (64, 256)).cuda()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return _steps(model, lambda: model(input_ids=words, labels=words).loss)


def own_checkpointing(folder):
    return _checkpointed(False)


def own_reentrant_checkpointing(folder):
    return _checkpointed(True)


def _sentence_model(folder):
    library, transformers = map(importorskip, ("sentence_transformers", "transformers"))
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "intermediate_size": 512}
    config = transformers.BertConfig(vocab_size=256, num_attention_heads=2, **sizes, **no_dropout)
    transformers.BertModel(config).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return library, library.SentenceTransformer(str(folder), device="cuda")


def sentence_training(folder):
    library, model = _sentence_model(folder)
    trainer = library.SentenceTransformerTrainer(
        model=model,
        args=_arguments(library.SentenceTransformerTrainingArguments, folder, 32),
        train_dataset=_table(anchor=_texts(64, 128), positive=_texts(64, 128)),
        loss=library.sentence_transformer.losses.MultipleNegativesRankingLoss(model),
    )
    return _training(trainer)


def sentence_encoding(folder):
    model, texts = _sentence_model(folder)[1], _texts(256, 192)
    return lambda: flat([torch.from_numpy(model.encode(texts, batch_size=256))])


def monai_segmentation(folder):
    monai = importorskip("monai")
    model = monai.networks.nets.UNet(2, 1, 4, (16, 32, 64), (2, 2), num_res_units=2).cuda()
    samples = [
        {"x": torch.randn(1, 192, 192), "y": torch.randint(4, (1, 192, 192)).float()}
        for _ in range(16)
    ]
    transform = monai.transforms.EnsureTyped(["x", "y"])
    batch = next(iter(monai.data.DataLoader(monai.data.Dataset(samples, transform), batch_size=16)))
    criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
    assert type(batch["x"]) is monai.data.MetaTensor
    return _steps(model, lambda: criterion(model(batch["x"].cuda()), batch["y"].cuda()))


def ultralytics_prediction(folder, count=8):
    model = importorskip("ultralytics").YOLO("yolo11n.yaml")
    for layer in model.model.modules():  # or every box of a new model has the same score
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    pictures = list(
        np.random.default_rng(0).integers(255, size=(count, 480, 480, 3), dtype="uint8")
    )

    def run():
        results = model.predict(pictures, imgsz=480, conf=0, max_det=5, device=0, verbose=False)
        return flat(result.boxes.conf for result in results)

    return run


def generation(folder, call=lambda function, prompts: function(prompts)):
    model, prompts = _llama(num_hidden_layers=4).eval(), torch.randint(2, 256, (256, 128)).cuda()

    def generate(prompts):
        return model.generate(prompts, min_new_tokens=4, max_new_tokens=4, do_sample=False)

    return lambda: flat([call(generate, prompts)])


def a_loss_that_dwarfs_the_model(folder):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 4, 1)).cuda()
    x, masks = torch.randn(16, 3, 64, 64).cuda(), torch.rand(16, 8, 256, 256).round().cuda()

    def loss():  # each predicted mask against each true one, at full size
        scores = F.interpolate(model(x), scale_factor=4, mode="bilinear")[:, :, None].sigmoid()
        return 1 - (scores * masks[:, None]).mean()

    return _steps(model, loss)


def torchvision_detection(folder):
    detection = importorskip("torchvision.models.detection")
    body = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU())
    for stride in (1, 1, 1, 2, 2, 2):
        body.extend([nn.Conv2d(32, 32, 3, stride, 1), nn.BatchNorm2d(32), nn.ReLU()])
    body.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((32, 64),), ((1.0,),))
    model = detection.RetinaNet(body, 3, 192, 192, anchor_generator=anchors).cuda()
    pictures = list(torch.rand(16, 3, 192, 192).cuda())
    boxes = torch.tensor([[8.0, 8, 48, 40], [60, 70, 130, 128]]).cuda()
    targets = [{"boxes": boxes + index, "labels": boxes[:, 0].long() % 3} for index in range(16)]
    return _steps(model, lambda: sum(model(pictures, targets).values()))


def whisper(folder):
    transformers = importorskip("transformers")
    tokens = dict.fromkeys(("pad", "bos", "eos", "decoder_start"), 1)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 256}
    config = transformers.WhisperConfig(
        vocab_size=256,
        d_model=32,
        max_source_positions=300,
        **{f"{name}_token_id": value for name, value in tokens.items()},
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )
    model = transformers.WhisperForConditionalGeneration(config).cuda()
    sound, words = torch.randn(48, 80, 600).cuda(), torch.randint(256, (48, 32)).cuda()
    words[::3, 20:] = -100
    return _steps(model, lambda: model(input_features=sound, labels=words).loss)


def gan_with_a_gradient_penalty(folder):
    torch.set_default_dtype(torch.float64)  # in float32, rounding flips some of LeakyReLU's slopes

    def stack(first, last, norm):
        units = [(nn.Conv2d(16, 16, 3, padding=1), norm(16), nn.LeakyReLU(0.2)) for _ in range(3)]
        return nn.Sequential(
            nn.Conv2d(first, 16, 1), *sum(units, ()), nn.Conv2d(16, last, 1)
        ).cuda()

    generator, critic = stack(4, 3, nn.BatchNorm2d), stack(3, 1, nn.InstanceNorm2d)
    noise, real = torch.randn(32, 4, 48, 48).cuda(), torch.randn(32, 3, 48, 48).cuda()

    def critics_loss():
        fake = generator(noise).detach()
        between = (0.3 * real + 0.7 * fake).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return critic(fake).mean() - critic(real).mean() + slope.square().mean()

    turns = (
        _steps(critic, critics_loss, 1),
        _steps(generator, lambda: -critic(generator(noise)).mean(), 1),
    )
    return lambda: torch.cat([turn() for turn in turns])


def graph_network(folder):
    pyg = importorskip("torch_geometric")
    model = pyg.nn.GAT(16, 64, 4, 8, heads=4).cuda()
    x, edges = torch.randn(8000, 16).cuda(), torch.randint(8000, (2, 40_000)).cuda()
    labels = torch.randint(8, (8000,)).cuda()
    return _steps(model, lambda: F.cross_entropy(model(x, edges), labels))
