"""Keep a Hugging Face Trainer's effective batch of 32, whatever the device can hold."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from batchfit.huggingface import tune

model = GPT2LMHeadModel(GPT2Config(vocab_size=1000, n_embd=64, n_layer=2, n_head=2))
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (64, 32))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, per_device_train_batch_size=32, num_train_epochs=1, save_strategy="no")
    trainer = Trainer(model, arguments, train_dataset=dataset)
    print(tune(trainer))
    print(f"loss {trainer.train().training_loss:.3f}")
