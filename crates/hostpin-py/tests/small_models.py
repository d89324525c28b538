"""Models from the configurations of `transformers`, with random weights.

Each function gives a model, a function from inputs to its loss, and inputs. `scale` widens it.
"""

import torch
import transformers

VOCABULARY = 256
_TEXT = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}


def _with_tokens(model, scale):
    tokens = torch.randint(VOCABULARY, (4, 32 * scale))
    return model, lambda tokens: model(tokens, labels=tokens).loss, [tokens]


def gpt2(scale=1):
    config = transformers.GPT2Config(n_layer=4, n_embd=64 * scale, n_head=4, **_TEXT)
    return _with_tokens(transformers.GPT2LMHeadModel(config), scale)


def llama(scale=1):
    config = transformers.LlamaConfig(
        num_hidden_layers=4,
        hidden_size=64 * scale,
        intermediate_size=176 * scale,
        num_attention_heads=4,
        num_key_value_heads=2,
        **_TEXT,
    )
    return _with_tokens(transformers.LlamaForCausalLM(config), scale)


def resnet(scale=1):
    widths = [width * scale for width in (32, 64, 128, 256)]
    config = transformers.ResNetConfig(
        embedding_size=8 * scale, hidden_sizes=widths, depths=[2, 2, 2, 2], num_labels=10
    )
    model = transformers.ResNetForImageClassification(config)
    inputs = [torch.randn(4, 3, 32 * (scale + 1), 32 * (scale + 1)), torch.randint(10, (4,))]
    return model, lambda images, labels: model(images, labels=labels).loss, inputs


MODELS = {"gpt2": gpt2, "llama": llama, "resnet": resnet}
