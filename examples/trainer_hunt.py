"""Fine-tunes distilgpt2 with Trainer. One sample has no answer, so its loss is 0 / 0.

    graphdbg run --guard examples/trainer_hunt.py [MODEL]

The script knows nothing of graphdbg. It needs transformers and accelerate.
"""

import sys
import tempfile

from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

IGNORED = -100
name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)


def sample(question, answer):
    asked, answered = tokenizer.encode(question), tokenizer.encode(answer)
    return {"input_ids": asked + answered, "labels": [IGNORED] * len(asked) + answered}


def answer_loss(outputs, labels, num_items_in_batch=None):
    logits, labels = outputs.logits[0, :-1], labels[0, 1:]
    total = cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")
    return total / (labels != IGNORED).sum()


samples = [sample(f"What is {k} and {k}?", f" It is {2 * k}.") for k in range(11)]
samples.append(sample("What is nothing and nothing?", ""))

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=4,
        num_train_epochs=1,
        save_strategy="no",
    )
    model = AutoModelForCausalLM.from_pretrained(name)
    Trainer(model, arguments, train_dataset=samples, compute_loss_func=answer_loss).train()
