"""Run a workload with an option's code applied as printed. Nothing here knows batchfit."""

import ast

import torch

_ORDINARY_LOOP = """
for batch in loader:
    loss = step(model, batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
_EVALUATION = """
model.eval()
with torch.no_grad():
    for batch in val_loader:
        loss = step(model, batch)
model.train()
"""


def run_as_printed(workload, code, size, seed=0):
    """The lines before its loop run once, and the rest in every epoch. Code with no loop gets the ordinary one."""
    statements = ast.parse(code).body
    if opening := next((n + 1 for n, one in enumerate(statements) if "os.environ" in ast.unparse(one)), 0):
        _execute(statements[:opening], {})  # before CUDA starts
    torch.manual_seed(seed)
    model, alive = workload.model().to(workload.device), {}
    keeps_output = "keep no output" not in code

    def step(model, batch):
        if not keeps_output:
            alive.clear()
        alive["batch"] = [tensor.to(workload.device) for tensor in batch]
        return workload.step(model, alive["batch"])

    if keeps_output:
        model.register_forward_hook(lambda module, inputs, output: alive.update(output=output))
    names = {"model": model, "optimizer": workload.optimizer(model.parameters()), "step": step}
    names |= {"loader": workload.loader(size), "val_loader": workload.val_loader(size)}
    if (start := next((n for n, one in enumerate(statements) if _is_training_loop(one)), None)) is None:
        start, names["torch"] = len(statements), torch
        statements += ast.parse(_ORDINARY_LOOP + _EVALUATION * (workload.val_dataset is not None)).body
    _execute(statements[:start], names)
    for _ in range(workload.epochs):
        _execute(statements[start:], names)
    if workload.device != "cuda":
        return None
    is_expandable = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    assert is_expandable == ("expandable_segments:True" in code), "The allocator is not the one that the code asks for."
    return torch.cuda.max_memory_reserved()


def _is_training_loop(statement):
    return isinstance(statement, ast.For) and ".backward()" in ast.unparse(statement)


def _execute(statements, names):
    exec(compile(ast.Module(statements, []), "<printed>", "exec"), names)
