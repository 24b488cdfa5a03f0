"""The ways in which a script's training loop is written."""

from dataclasses import dataclass

from benchmarks.drawn import data

_FORWARD = """
$tokens = $on_device
$before_forward
$output = $net($tokens)
$loss = $loss_formula
$after_forward
"""
_UPDATE = """
$optimizer.zero_grad()
$loss.backward()
$optimizer.step()
"""
_EPOCHS = """
$optimizer = $new_optimizer
$step = 0
for $epoch in range($start, $EPOCHS):
    for $each:
        $cut
        $forward
        $update
        $step += 1
        $after_step
    print(f"epoch {$epoch}: loss {$loss.item():.3f}")
"""
_RANGE = """
$optimizer = $new_optimizer
$open_iterator
for $step in range($start + 1, $STEPS + 1):
    $fetch
    $forward
    $update
    $after_step
    if $step % 100 == 0:
        print(f"step {$step}: loss {$loss.item():.3f}")
"""
_WHILE_STEPS = """
$optimizer = $new_optimizer
$open_iterator
$step = $start
while $step < $STEPS:
    $fetch
    $forward
    $update
    $step += 1
    $after_step
"""
_WHILE_TRUE = """
$optimizer = $new_optimizer
$open_iterator
$step = $start
while True:
    $fetch
    $forward
    $update
    $step += 1
    $after_step
    if $step >= $STEPS:
        break
"""
_WHILE_SAMPLES = """
$optimizer = $new_optimizer
$open_iterator
$step = 0
$seen = $start
while $seen < $SAMPLES:
    $fetch
    $forward
    $update
    $step += 1
    $seen += len($unpacked)
    $after_step
"""
_ACCUMULATING = """
$optimizer = $new_optimizer
$open_iterator
for $step in range($start + 1, $STEPS + 1):
    for part in range($accumulation):
        $fetch
        $forward
        ($loss / $accumulation).backward()
    nn.utils.clip_grad_norm_($net.parameters(), 1.0)
    $optimizer.step()
    $optimizer.zero_grad()
    $after_step
"""
_CLASS_EPOCHS = """
class $Runner:
    def __init__(self, $model):
        $net = $model
        self.$optimizer = $new_optimizer
        $step = 0
        $epoch = $start

    def train_step(self, $batch):
        $forward
        self.$optimizer.zero_grad()
        $loss.backward()
        self.$optimizer.step()

    def train_epoch(self):
        for $each:
            $cut
            self.train_step($batch)
            $step += 1
            $after_step

    def fit(self):
        while $epoch < $EPOCHS:
            self.train_epoch()
            $epoch += 1


$Runner($model).fit()
"""
_CLASS_SAMPLES = """
class $Runner:
    def __init__(self, $model):
        $net = $model
        self.$optimizer = $new_optimizer
        $step = 0
        $seen = $start

    def train_step(self, $batch):
        $forward
        self.$optimizer.zero_grad()
        $loss.backward()
        self.$optimizer.step()
        $step += 1
        $seen += len($unpacked)

    def run(self):
        $open_iterator
        while $seen < $SAMPLES:
            $fetch
            self.train_step($batch)
            $after_step


$Runner($model).run()
"""
_ACCELERATE = """
accelerator = Accelerator()
$optimizer = $new_optimizer
$model, $optimizer, $loader = accelerator.prepare($model, $optimizer, $loader)
$step = 0
for $epoch in range($start, $EPOCHS):
    for $each:
        $forward
        accelerator.backward($loss)
        $optimizer.step()
        $optimizer.zero_grad()
        $step += 1
        $after_step
"""
_LIGHTNING = """
class Task(lightning.LightningModule):
    def __init__(self, $model):
        super().__init__()
        $net = $model

    def training_step(self, $batch, index):
        $forward
        return $loss

    $lightning_hook

    def configure_optimizers(self):
        return $new_optimizer


trainer = lightning.Trainer($limit, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Task($model), $loader)
$model.to(device)
"""
_LIGHTNING_HOOK = """
def on_train_batch_end(self, outputs, $batch, index):
    $after_step
"""
_TRAINER = """
class TaskTrainer(Trainer):
    def compute_loss(self, $model, inputs, return_outputs=False, num_items_in_batch=None):
        $forward
        return $loss

    $trainer_hook


training_arguments = TrainingArguments(
    output_dir="out",
    per_device_train_batch_size=$size,
    $limit,
    save_strategy="no",
    report_to="none",
    remove_unused_columns=False,
    disable_tqdm=True,
)
TaskTrainer(
    $model,
    training_arguments,
    train_dataset=$trainer_dataset,
    data_collator=lambda rows: {"input_ids": $trainer_collated},
).train()
"""
_TRAINER_HOOK = """
def training_step(self, *arguments, **named):
    $loss = super().training_step(*arguments, **named)
    $after_step
    return $loss
"""


@dataclass
class Loop:
    text: str
    counts: str  # what ends the run: "epochs", "steps" or "samples"
    data_kinds: tuple
    seconds_per_step: float = 0.9e-3
    is_framework: bool = False


LOOPS = {
    "for epochs": Loop(_EPOCHS, "epochs", data.WITH_EPOCHS),
    "for steps": Loop(_RANGE, "steps", data.KINDS),
    "while steps": Loop(_WHILE_STEPS, "steps", data.KINDS),
    "while true": Loop(_WHILE_TRUE, "steps", data.KINDS),
    "while samples": Loop(_WHILE_SAMPLES, "samples", data.KINDS),
    "accumulating": Loop(_ACCUMULATING, "steps", data.KINDS),
    "class, epochs": Loop(_CLASS_EPOCHS, "epochs", data.WITH_EPOCHS),
    "class, samples": Loop(_CLASS_SAMPLES, "samples", data.KINDS),
    "Accelerate": Loop(_ACCELERATE, "epochs", data.LOADERS, 1.5e-3, is_framework=True),
    "Lightning, epochs": Loop(_LIGHTNING, "epochs", data.LOADERS, 2e-3, is_framework=True),
    "Lightning, steps": Loop(_LIGHTNING, "steps", data.LOADERS, 2e-3, is_framework=True),
    "Trainer, epochs": Loop(_TRAINER, "epochs", ("fixed loader", "padded loader"), 3e-3, is_framework=True),
    "Trainer, steps": Loop(_TRAINER, "steps", ("fixed loader", "padded loader", "stream"), 3e-3, is_framework=True),
}
# A kind of loop that has one way here is drawn about as often as one that has several.
WEIGHTS = [2 if name in ("for epochs", "for steps", "accumulating", "Accelerate") else 1 for name in LOOPS]
# By what the loop counts: its constant, the share of the run that is done, and what a checkpoint notes.
_COUNTING = {
    "epochs": {"run_length": "$EPOCHS = $epochs", "progress": "($epoch + 1) / $EPOCHS", "position": "$epoch"},
    "steps": {"run_length": "$STEPS = $steps", "progress": "$step / $STEPS", "position": "$step"},
    "samples": {"run_length": "$SAMPLES = $sample_count", "progress": "$seen / $SAMPLES", "position": "$seen"},
}


def loop_pieces(name, data_kind, has_after_step):
    loop = LOOPS[name]
    pieces = _COUNTING[loop.counts] | {
        "loop": loop.text,
        "forward": _FORWARD,
        "update": _UPDATE,
        "on_device": "$unpacked.to(device)",
        "net": "$model",
        "step": "$step_name",
        "epoch": "$epoch_name",
        "seen": "$seen_name",
        "batch_number": "($step * $accumulation + part)" if name == "accumulating" else "$step",
    }
    if name.startswith("class"):
        pieces |= {"net": "self.$model", "step": "self.$step_name"}
        pieces |= {"epoch": "self.$epoch_name", "seen": "self.$seen_name"}
    if loop.is_framework:
        pieces["on_device"] = "$unpacked"
    if name.startswith("Lightning"):
        pieces |= {"net": "self.$model", "step": "self.global_step", "epoch": "self.current_epoch"}
        pieces["limit"] = "max_epochs=$EPOCHS" if loop.counts == "epochs" else "max_steps=$STEPS"
        pieces["lightning_hook"] = _LIGHTNING_HOOK if has_after_step else ""
    if name.startswith("Trainer"):
        pieces |= {"net": "self.model", "step": "self.state.global_step", "epoch": "int(self.state.epoch)"}
        pieces |= {"on_device": 'inputs["input_ids"]', "batching": ""}
        pieces |= {"trainer_dataset": "$samples", "trainer_collated": "$collate(rows)"}
        pieces["limit"] = "num_train_epochs=$EPOCHS" if loop.counts == "epochs" else "max_steps=$STEPS"
        pieces["trainer_hook"] = _TRAINER_HOOK if has_after_step else ""
        if data_kind == "stream":
            pieces["trainer_dataset"] = "Stream()"
        if data_kind == "fixed loader":
            pieces["trainer_dataset"] = "TensorDataset($samples)"
            pieces["trainer_collated"] = "torch.stack([row for (row,) in rows])"
    return pieces
