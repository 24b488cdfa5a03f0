"""``tune`` goes through each Trainer's own methods, and keeps what it was given."""

import os
import threading
from pathlib import Path

import pytest
import torch
import transformers

import batchfit
from batchfit.huggingface import tune
from batchfit.huggingface.sending import sendable
from batchfit.runners.pickling.workload_file import WorkloadFile, WorkloadReader
from batchfit.trial.workload import RealRun
from batchfit.workloads.huggingface.workload import HuggingFaceWorkload
from tests.huggingface.trainers import Pairs, Preference, Tagger, arguments, rows, run_out_above

pytestmark = pytest.mark.filterwarnings("ignore")


class Watcher(transformers.TrainerCallback):
    """It holds its Trainer and the accelerator, writes a file, and ends training at once."""

    def __init__(self, trainer):
        self.trainer, self.accelerator = trainer, trainer.accelerator

    def on_step_end(self, args, state, control, model, **_):
        assert self.trainer.model is model and self.trainer.state is state and self.accelerator.is_main_process
        Path("steps").write_text(str(state.global_step))
        control.should_training_stop = True


class Locked(transformers.TrainerCallback):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.usefixtures("short_trials_only")
def test_a_subclass_keeps_its_reference_model_its_attributes_and_its_callbacks():
    args = arguments(per_device_train_batch_size=8, per_device_eval_batch_size=4, bf16=True, use_cpu=True)
    trainer = Preference(Tagger(), args, ["a b c"] * 40, [Locked()])
    trainer.add_callback(Watcher(trainer))
    callbacks, weights = list(trainer.callback_handler.callbacks), trainer.model.net[1].weight.clone()

    result = tune(trainer, progress=False)

    assert (result.plan, args.per_device_eval_batch_size) == (batchfit.Plan(4, 2), 3)
    for text in ("in-batch negatives", "Locked cannot be sent", "per_device_eval_batch_size=4, so that is now 3"):
        assert any(text in warning for warning in result.warnings), text
    assert result.held_back_writes == [os.path.realpath("steps")] and not os.path.exists("steps")
    assert trainer.callback_handler.callbacks == callbacks and torch.equal(trainer.model.net[1].weight, weights)
    assert trainer.train().global_step == 1
    assert {"eval_a_loss", "eval_b_loss"} <= set(trainer.evaluate())


def test_the_longest_of_two_fields_meet_under_a_batch_sampler_of_the_trainers_own():
    data = rows(64, 2)
    data[0]["input_ids"] = data[40]["labels"] = torch.ones(30, dtype=torch.long)
    trainer = Pairs(Tagger(), arguments(per_device_train_batch_size=8, use_cpu=True), train_dataset=data)
    assert tune(trainer, progress=False).batch_size == 4  # 8 x (30 + 2) values would fit, 8 x (30 + 30) would not


class Generator(transformers.T5ForConditionalGeneration):
    """It ends at once, as an untrained model may. Its memory goes by the tokens that it has generated."""

    def forward(self, input_ids=None, labels=None, encoder_outputs=None, **inputs):
        output = super().forward(input_ids, labels=labels, encoder_outputs=encoder_outputs, **inputs)
        if labels is None:
            run_out_above(len(output.logits) * output.logits.shape[1], 20)
            output.logits[..., self.config.eos_token_id] = 1e4
        return output


def needs_every_prediction(result):
    assert len(result.predictions) == 100
    return {}


def test_generation_is_counted_at_its_full_length():
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    sizes = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "generation_max_length": 6}
    args = arguments(transformers.Seq2SeqTrainingArguments, **sizes, predict_with_generate=True, use_cpu=True)
    data, model = {"train_dataset": rows(16, 3), "eval_dataset": rows(100, 3)}, Generator(config)
    model.generation_config.use_cache = False  # so that each pass has all the tokens
    trainer = transformers.Seq2SeqTrainer(model, args, **data, compute_metrics=needs_every_prediction)
    result = tune(trainer, progress=False)
    assert (result.batch_size, args.per_device_eval_batch_size) == (8, 4)  # 4 samples x 5 tokens
    assert any("compute_metrics raised AssertionError" in warning for warning in result.warnings)
    assert trainer.model.generation_config.min_new_tokens is None


class Counter(transformers.TrainerCallback):
    def __init__(self):
        self.events = []

    def on_evaluate(self, args, state, control, metrics, eval_dataloader, **_):
        self.events.append((state.global_step, len(eval_dataloader), metrics["eval_count"]))


def count(result):
    return {"count": len(result.predictions)}


def test_the_whole_run_is_the_users_own():
    args = arguments(num_train_epochs=2, eval_strategy="epoch", save_strategy="epoch", use_cpu=True)
    args.per_device_eval_batch_size = 5
    trainer = transformers.Trainer(
        Tagger(), args, train_dataset=rows(24), eval_dataset=rows(10), compute_metrics=count, callbacks=[Counter()]
    )
    file = WorkloadFile()
    with sendable(trainer) as (duplicate, _):
        layout = file.write(HuggingFaceWorkload(duplicate, True), {})
    workload = WorkloadReader(file.handle, layout, torch.device("cpu")).load()
    file.close()

    workload.run_whole(RealRun(4, 2, torch.device("cpu"), 0))

    code = workload.user_code()
    assert next(item for item in code if isinstance(item, Counter)).events == [(3, 2, 10), (6, 2, 10)]
    assert {workload.trainer.model, transformers.Trainer, count, transformers.default_data_collator} <= set(code)
    assert sorted(os.listdir("out")) == ["checkpoint-3", "checkpoint-6"]
