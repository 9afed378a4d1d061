"""ResNet-50 and GPT-2 with seeded random weights, and the steps that the comparison and the benchmark both run.

A model's library is imported when it is needed, so that start-to-exit times include no other library.
"""

from collections.abc import Callable

import torch

GPU = torch.device("cuda")
CLASS_COUNT = 1000
VOCABULARY_SIZE = 50257


def create_resnet50() -> torch.nn.Module:
    import torchvision

    torch.manual_seed(0)
    return torchvision.models.resnet50(weights=None).to(GPU)


def create_gpt2() -> torch.nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    with GPU:
        return GPT2LMHeadModel(GPT2Config(vocab_size=VOCABULARY_SIZE))


def generate_images(batch_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns images and their labels, on the CPU."""
    images = torch.randn(batch_size, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return images, torch.randint(CLASS_COUNT, (batch_size,))


def generate_tokens(batch_size: int, length: int) -> torch.Tensor:
    """Returns token IDs, on the CPU."""
    return torch.randint(VOCABULARY_SIZE - 1, (batch_size, length))


def decode_tokens(model: torch.nn.Module, prompt: torch.Tensor, count: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Greedily decodes exactly `count` tokens. Returns the sequence, and the logits of each step."""
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=count,
        max_new_tokens=count,
        pad_token_id=VOCABULARY_SIZE - 1,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return output.sequences, list(output.logits)


def _run_training_step(optimizer: torch.optim.Optimizer, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
    optimizer.zero_grad()
    with torch.autocast(GPU.type, dtype=torch.bfloat16):
        loss = forward()
    loss.backward()
    optimizer.step()
    return loss.detach()


class ResnetTrainer:
    def __init__(self) -> None:
        self.model = create_resnet50().to(memory_format=torch.channels_last).train()
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)

    def step(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return _run_training_step(
            self._optimizer, lambda: torch.nn.functional.cross_entropy(self.model(images), labels)
        )


class Gpt2Trainer:
    def __init__(self) -> None:
        self.model = create_gpt2().train()
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def step(self, token_ids: torch.Tensor) -> torch.Tensor:
        return _run_training_step(
            self._optimizer, lambda: self.model(input_ids=token_ids, labels=token_ids, use_cache=False).loss
        )
