"""The PyTorch steps that the benchmarks time. Each function builds one, and returns it."""

import torch
from torch import nn


def training(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def encoder(compiled=False):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
    forward, x = torch.compile(model) if compiled else model, torch.randn(8, 64, 128)
    return training(model, lambda: forward(x).square().mean())


def language_model(model, shape):
    tokens = torch.randint(1000, shape)
    return training(model.train(), lambda: model(input_ids=tokens, labels=tokens).loss)


def llama_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    return LlamaForCausalLM(config)


def pretrained(name):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def generate():
    model, prompt = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), torch.arange(100, 116)[None]
    return lambda: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, do_sample=False)


MODELS = {
    "encoder": encoder,
    "compiled": lambda: encoder(compiled=True),
    "llama": lambda: language_model(llama_model(), (2, 128)),
    "distilgpt2": lambda: language_model(pretrained("distilbert/distilgpt2"), (2, 64)),
    "generate": generate,
}
