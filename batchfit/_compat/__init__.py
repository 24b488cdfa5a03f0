"""Every use of a private name of torch, Lightning, transformers or Hydra. tests/unit/test_compat.py checks each."""

DYNAMO = "torch._dynamo"  # every optimizer imports it, and that takes seconds
