"""Beam search with a key-value cache during evaluation, whose memory grows with every generated token."""

import argparse

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, required=True)
args = parser.parse_args()
torch.manual_seed(0)
config = GPT2Config(vocab_size=1000, n_positions=256, n_embd=1024, n_layer=2, n_head=8, bos_token_id=1, eos_token_id=2)
model = GPT2LMHeadModel(config).cuda()
optimizer = torch.optim.AdamW(model.parameters())
train = DataLoader(torch.randint(1000, (2000, 32)), args.batch_size, shuffle=True)
prompts = DataLoader(torch.randint(1000, (400, 8)), args.batch_size)
BEAMS, NEW_TOKENS = 5, 120


@torch.no_grad()
def decode(tokens):
    tokens, cache = tokens.repeat_interleave(BEAMS, 0), None
    for _ in range(NEW_TOKENS):
        output = model(tokens, past_key_values=cache, use_cache=True)
        cache, tokens = output.past_key_values, output.logits[:, -1].argmax(1, keepdim=True)
        cache.reorder_cache(torch.randperm(len(tokens)).cuda())


for _epoch in range(2):
    model.train()
    for tokens in train:
        model(tokens.cuda(), labels=tokens.cuda()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    for tokens in prompts:
        decode(tokens.cuda())
print("done")
