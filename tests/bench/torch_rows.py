"""The PyTorch rows. To add one, write a function, list it at the bottom, and add a row in `rows.py`."""

import functools
import gc
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpu"))

import models
import timing
from models import GPU
from timing import Workload, serve_timings

TRAINING_STEP_COUNT = 4


repeat_action = functools.partial(timing.repeat_action, synchronize=torch.cuda.synchronize)


def prepare_eager_operations() -> Workload:
    values = torch.ones(1024, device=GPU)
    return repeat_action(lambda: (values * values + values).relu(), 4000, operations_per_action=3)


def prepare_scalar_read() -> Workload:
    values = torch.ones(1024, device=GPU)
    return repeat_action(lambda: values.sum().item(), 2000)


def prepare_resnet_inference() -> Workload:
    model = models.create_resnet50().eval()
    image = models.generate_images(1)[0].contiguous().to(GPU)

    def classify() -> None:
        # Reading the result makes this the latency of one request.
        with torch.inference_mode():
            model(image).argmax().item()

    return repeat_action(classify, 30)


def prepare_gpt2_decoding() -> Workload:
    model = models.create_gpt2().eval()
    prompt = models.generate_tokens(1, 16).to(GPU)
    count = 32
    return repeat_action(lambda: models.decode_tokens(model, prompt, count), 1, operations_per_action=count)


def prepare_resnet_training() -> Workload:
    trainer = models.ResnetTrainer()
    images, labels = (tensor.to(GPU) for tensor in models.generate_images(128))
    return repeat_action(lambda: trainer.step(images, labels), TRAINING_STEP_COUNT)


def prepare_gpt2_training() -> Workload:
    trainer = models.Gpt2Trainer()
    token_ids = models.generate_tokens(8, 1024).to(GPU)
    return repeat_action(lambda: trainer.step(token_ids), TRAINING_STEP_COUNT)


def prepare_resnet_from_pinned() -> Workload:
    trainer = models.ResnetTrainer()
    batch = [tensor.pin_memory() for tensor in models.generate_images(128)]
    return repeat_action(
        lambda: trainer.step(*(tensor.to(GPU, non_blocking=True) for tensor in batch)), TRAINING_STEP_COUNT
    )


def prepare_bert_inference() -> Workload:
    from transformers import BertConfig, BertModel

    with GPU:
        model = BertModel(BertConfig()).eval()
    token_ids = torch.randint(30000, (1, 128))

    def embed() -> None:
        with torch.inference_mode():
            model(token_ids.to(GPU)).pooler_output.cpu()

    return repeat_action(embed, 30)


def _add_low_rank_adapter(layer: torch.nn.Linear) -> list[torch.nn.Parameter]:
    rank = 8
    adapter = torch.nn.Sequential(
        torch.nn.Linear(layer.in_features, rank, bias=False), torch.nn.Linear(rank, layer.out_features, bias=False)
    ).to(layer.weight)
    layer.register_forward_hook(lambda _, inputs, output: output + adapter(inputs[0]))
    return list(adapter.parameters())


def prepare_lora_training() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(hidden_size=768, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=12)
    with GPU:
        model = LlamaForCausalLM(config).bfloat16().requires_grad_(False)
    projections = [layer for name, layer in model.named_modules() if name.endswith(("q_proj", "v_proj"))]
    optimizer = torch.optim.AdamW([weight for layer in projections for weight in _add_low_rank_adapter(layer)], 1e-4)
    token_ids = torch.randint(config.vocab_size, (4, 256), device=GPU)

    def train_step() -> None:
        model(token_ids, labels=token_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return repeat_action(train_step, TRAINING_STEP_COUNT)


def prepare_offloading() -> Workload:
    tensors = [torch.ones(4 << 20).pin_memory() for _ in range(16)]

    def scale_all() -> None:
        for tensor in tensors:
            tensor.copy_(tensor.to(GPU, non_blocking=True) * -1, non_blocking=True)
        torch.cuda.synchronize()

    return repeat_action(scale_all, 4)


def _create_mlp() -> tuple[torch.nn.Module, torch.Tensor]:
    layers = (
        layer for _ in range(8) for layer in (torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.LayerNorm(512))
    )
    return torch.nn.Sequential(*layers).requires_grad_(False).to(GPU), torch.randn(64, 512, device=GPU)


def prepare_compiled_model() -> Workload:
    model, inputs = _create_mlp()
    compiled = torch.compile(model)
    return repeat_action(lambda: compiled(inputs), 300)


def prepare_graph_replay() -> Workload:
    model, inputs = _create_mlp()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        model(inputs)
    with torch.cuda.graph(graph, stream=stream):
        outputs = model(inputs)

    def replay() -> None:
        # Referring to the model here keeps its weights alive.
        inputs.copy_(model[2].weight)
        graph.replay()
        outputs[0, 0].item()

    return repeat_action(replay, 500)


def prepare_fft_and_svd() -> Workload:
    image = torch.randn(512, 512, device=GPU)
    return repeat_action(lambda: torch.linalg.svd(torch.fft.fft2(image).abs()[:64, :64]).S[0].item(), 50)


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    serve_timings(
        prepare_eager_operations,
        prepare_scalar_read,
        prepare_resnet_inference,
        prepare_gpt2_decoding,
        prepare_resnet_training,
        prepare_gpt2_training,
        prepare_lora_training,
        prepare_offloading,
        prepare_resnet_from_pinned,
        prepare_bert_inference,
        prepare_compiled_model,
        prepare_graph_replay,
        prepare_fft_and_svd,
        free_memory=_free_memory,
    )
