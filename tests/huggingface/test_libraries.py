"""The real subclasses, where they are installed, with tiny random models."""

import pytest
import transformers

from batchfit.huggingface import tune
from tests.huggingface.trainers import arguments, run_out_above

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
OPTIONS = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 3, "max_steps": 2, "eval_strategy": "epoch"}


class FitsTwo(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        run_out_above(args.per_device_train_batch_size, 2)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate("_.?abcde")}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_", eos_token=".", unk_token="?")


def data(**columns):
    texts = datasets.Dataset.from_dict({name: [text] * 16 for name, text in columns.items()})
    return {"train_dataset": texts, "eval_dataset": texts, "callbacks": [FitsTwo()]}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE))


def sft():
    trl = pytest.importorskip("trl")
    args = arguments(trl.SFTConfig, **OPTIONS, bf16=True, use_cpu=True)
    return trl.SFTTrainer(llama(), args, processing_class=tokenizer(), **data(text="a b c"))


def dpo():
    trl = pytest.importorskip("trl")
    args = arguments(trl.DPOConfig, **OPTIONS, bf16=True, use_cpu=True, sync_ref_model=True)
    texts = data(prompt="a ", chosen="b c", rejected="d")
    return trl.DPOTrainer(llama(), llama(), args, processing_class=tokenizer(), **texts)


def sentences():
    library = pytest.importorskip("sentence_transformers", "6.0")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    transformers.BertModel(transformers.BertConfig(**SHAPE)).save_pretrained("model")
    tokenizer().save_pretrained("model")
    model = library.SentenceTransformer("model", device="cpu")
    args = arguments(library.SentenceTransformerTrainingArguments, **OPTIONS, use_cpu=True)
    loss = MultipleNegativesRankingLoss(model)
    return library.SentenceTransformerTrainer(model, args, loss=loss, **data(anchor="a b", positive="c d e"))


@pytest.mark.parametrize("build", [sft, dpo, sentences])
def test_it_trains_after_tuning(build):
    trainer = build()
    result = tune(trainer, progress=False)
    assert (result.batch_size, result.plan.accumulation_steps, trainer.args.per_device_eval_batch_size) == (2, 2, 3)
    assert any("in-batch negatives" in warning for warning in result.warnings) == (build is sentences)
    assert trainer.train().global_step == 2
