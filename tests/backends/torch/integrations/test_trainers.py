"""The libraries that people train with, each the real one."""

from pathlib import Path

import accelerate
import lightning
import peft
import pytest
import torch
import transformers
from torch import nn

import graphdbg
from tests.backends.torch.support import assert_blames_the_mark, distance, fault_of, state_of

pytestmark = pytest.mark.filterwarnings("ignore")


def language_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32,
        n_positions=16,
        n_embd=16,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config)


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config)


class InOrder(transformers.Trainer):
    """Sample k begins with the token k."""

    bad_sample = None

    def _get_train_sampler(self, *_):
        return range(len(self.train_dataset))

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        is_bad = inputs["input_ids"][0, 0].item() == self.bad_sample
        loss = outputs.loss + distance(outputs.logits[0], is_bad)
        return (loss, outputs) if return_outputs else loss


def trainer_for(model, folder, bad_sample=None, **options):
    rows = [torch.arange(k, k + 6) for k in range(9)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=1, gradient_accumulation_steps=3, num_train_epochs=1,
        report_to=[], disable_tqdm=True, use_cpu=True, eval_strategy="steps", eval_steps=2,
        **options,
    )  # fmt: skip
    trainer = InOrder(model, arguments, train_dataset=data, eval_dataset=data[:2])
    trainer.bad_sample = bad_sample
    return trainer


@pytest.mark.parametrize(
    ("adapt", "options"),
    [
        (lambda model: model, {}),
        (lambda model: model, {"gradient_checkpointing": True, "bf16": True}),
        (with_lora, {}),
    ],
    ids=["plain", "checkpointed", "lora"],
)
class TestTrainer:
    def test_a_healthy_run_is_unchanged(self, adapt, options, tmp_path, capfd):
        bare = adapt(language_model())
        trainer_for(bare, tmp_path, **options).train()
        model = adapt(language_model())
        with graphdbg.guard():
            trainer_for(model, tmp_path, **options).train()
        assert state_of(model) == state_of(bare) and "graphdbg:" not in capfd.readouterr().err

    def test_the_report_gives_its_step_and_micro_batch(self, adapt, options, tmp_path):
        model = adapt(language_model())
        error = fault_of(trainer_for(model, tmp_path, 4, **options).train)
        assert_blames_the_mark(error)
        assert (error.details["step"], error.details["micro_batch"]) == (2, [2, 3])
        assert all(each.isfinite().all() for each in model.parameters())


def test_a_guarded_training_step_blames_a_gradient_in_the_step_that_made_it(tmp_path):
    trainer = trainer_for(language_model(), tmp_path, 4)
    trainer.training_step = graphdbg.guard(trainer.training_step)
    with pytest.raises(graphdbg.NumericsError) as raised:
        trainer.train()
    assert_blames_the_mark(raised.value)
    assert (raised.value.details["run"], raised.value.details["step"]) == (5, 2)


def test_a_guarded_model_trains_and_saves_as_the_bare_one(tmp_path):
    bare, model = language_model(), graphdbg.guard(language_model())
    for each in (bare, model):
        trainer_for(each, tmp_path).train()
    model.save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert state_of(model) == state_of(bare) == state_of(loaded)


def test_a_guarded_model_tells_of_a_bad_gradient_that_it_cannot_trace(tmp_path, capfd):
    trainer = trainer_for(graphdbg.guard(language_model()), tmp_path, 4)
    with pytest.raises(graphdbg.NumericsError, match="already held NaN"):
        trainer.train()
    assert "The gradient of transformer.wte.weight is not finite" in capfd.readouterr().err


def spoil_the_third_token(model):
    calls = []

    def spoil(module, args, output):
        is_third = output.shape[1] == 1 and len(calls) >= 2
        calls.append(None)
        return output / 0 if is_third else output  # origin

    model.transformer.h[1].mlp.register_forward_hook(spoil)


@pytest.mark.parametrize("has_target", [False, True])
def test_generate_is_unchanged_and_guarded(has_target):
    def generate(model):
        torch.manual_seed(1)
        options = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": True}
        if has_target:
            return graphdbg.guard(model).generate(prompt, **options)
        with graphdbg.guard():
            return model.generate(prompt, **options)

    model, prompt = language_model().eval(), torch.tensor([[1, 2, 3]])
    torch.manual_seed(1)
    expected = model.generate(prompt, min_new_tokens=5, max_new_tokens=5, do_sample=True)
    assert generate(model).tolist() == expected.tolist()
    spoil_the_third_token(model)
    with pytest.raises(graphdbg.NumericsError) as raised:
        generate(model)
    assert_blames_the_mark(raised.value)


class Lit(lightning.LightningModule):
    def __init__(self, bad_batch=None, divisor=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2))
        self.bad_batch, self.divisor = bad_batch, divisor

    def training_step(self, batch, index):
        return distance(self.layers(batch), index == self.bad_batch)

    def validation_step(self, batch, index):
        self.log("loss", self.layers(batch).sum() / self.divisor)  # origin

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def fit(model):
    data = torch.utils.data.DataLoader(torch.arange(96.0).view(24, 4), 4)
    lightning.Trainer(
        accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1,
        logger=False, enable_checkpointing=False, enable_progress_bar=False, num_sanity_val_steps=0,
    ).fit(model, data, data)  # fmt: skip
    return model


class TestLightning:
    def test_a_healthy_run_is_unchanged(self):
        expected = state_of(fit(Lit()))
        assert state_of(fit(graphdbg.guard(Lit()))) == expected
        with graphdbg.guard():
            assert state_of(fit(Lit())) == expected

    def test_the_report_gives_its_step_and_micro_batch(self):
        error = fault_of(lambda: fit(Lit(bad_batch=3)))
        assert_blames_the_mark(error)
        assert (error.details["step"], error.details["micro_batch"]) == (1, [2, 2])

    def test_with_two_optimizers_the_step_is_still_the_one_that_it_logs(self):
        class Twice(Lit):
            def configure_optimizers(self):
                return [torch.optim.SGD(each.parameters()) for each in self.layers[::2]]

            def training_step(self, batch, index):
                self.log("batch", float(index))
                for each in self.optimizers():
                    self.manual_backward(super().training_step(batch, index))
                    each.step()

        logger = lightning.pytorch.loggers.CSVLogger("logs", flush_logs_every_n_steps=1)
        model = Twice(bad_batch=3)
        model.automatic_optimization = False
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, logger=logger, log_every_n_steps=1,
            enable_checkpointing=False, enable_progress_bar=False,
        )  # fmt: skip
        data = torch.utils.data.DataLoader(torch.ones(24, 4), 4)
        error = fault_of(lambda: trainer.fit(model, data))
        last_logged = Path(logger.experiment.metrics_file_path).read_text().split()[-1]
        assert last_logged == "2.0,0,2" and error.details["step"] == 3

    def test_a_model_that_no_variable_holds_has_its_own_names(self, tmp_path):
        with graphdbg.record(dump_root=tmp_path):
            options = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
            lightning.Trainer(accelerator="cpu", max_steps=1, **options).fit(
                Lit(), torch.utils.data.DataLoader(torch.ones(4, 4), 4)
            )
        assert "layers.0.weight" in graphdbg.open_dump(tmp_path).latest.graph.nodes

    def test_a_validation_loss_that_is_only_logged_counts(self):
        assert_blames_the_mark(fault_of(lambda: fit(Lit(divisor=0.0))))
        with pytest.raises(graphdbg.NumericsError) as raised:
            fit(graphdbg.guard(Lit(divisor=0.0)))
        assert_blames_the_mark(raised.value)


def test_accelerate():
    def train():
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = nn.Linear(4, 2)
        data = torch.utils.data.DataLoader(torch.randn(24, 4), 4)
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer, data = accelerator.prepare(model, optimizer, data)
        for index, batch in enumerate(data):
            with accelerator.accumulate(model):
                accelerator.backward(distance(model(batch), index == 2))
                optimizer.step()
                optimizer.zero_grad()

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    error = fault_of(train)
    assert_blames_the_mark(error)
    assert (error.details["run"], error.details["micro_batch"]) == (2, [1, 2])
