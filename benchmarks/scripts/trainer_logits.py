"""The Hugging Face Trainer, whose evaluation gathers every logit on the device."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments


def texts(count):
    tokens = torch.ones(64, dtype=torch.long)
    return [{"input_ids": tokens, "labels": tokens}] * count


(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model = GPT2LMHeadModel(GPT2Config(vocab_size=4000, n_embd=256, n_layer=3, n_head=4, bos_token_id=0, eos_token_id=0))
trainer = Trainer(
    model,
    arguments,
    train_dataset=texts(4000),
    eval_dataset=texts(500),
    compute_metrics=lambda predicted: {"count": len(predicted.label_ids)},
)
trainer.train()
