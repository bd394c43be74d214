"""Fine-tune distilgpt2 with Hugging Face's Trainer, and save how the weights changed.

It knows nothing of oomguard. Dropout is off, because a split draws other masks.
"""

import pydoc_data.topics

import torch
import transformers

NAME, SAMPLES, LENGTH, STEPS = "distilbert/distilgpt2", 8, 128, 1

no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, **no_dropout)
text = pydoc_data.topics.topics["specialnames"]
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(" ".join(text.split()))["input_ids"]
texts = torch.tensor(tokens[: STEPS * SAMPLES * LENGTH]).view(-1, LENGTH)
masks = [torch.arange(LENGTH) < LENGTH - 13 * (index % 5) for index in range(len(texts))]
rows = [
    {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    for ids, mask in zip(texts, masks, strict=True)
]
arguments = transformers.TrainingArguments(
    "runs",
    fp16=True,
    per_device_train_batch_size=SAMPLES,
    max_steps=STEPS,
    optim="sgd",
    learning_rate=0.01,
    save_strategy="no",
    report_to=[],
)
before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.accelerator.scaler = torch.amp.GradScaler(init_scale=1024.0)  # the default skips step 1
trainer.train()
change = torch.nn.utils.parameters_to_vector(model.cpu().parameters()).detach() - before
counts = {
    "peak": torch.cuda.max_memory_allocated(),
    "refusals": torch.cuda.memory_stats()["num_ooms"],
}
torch.save({"change": change, **counts}, "result.pt")
