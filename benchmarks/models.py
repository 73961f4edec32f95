"""Times whole models under `torch.compile` beside eager PyTorch: `python -m benchmarks.models [NAME]... [--inductor]`.

Each is a forward pass in bf16, with random weights and no output head, except that `train` is a step of training.
It needs `transformers` and `timm`.
"""

import argparse
import copy
import gc
import math
import statistics
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch

from hipgraph.torch import Report

RUNS = 20
WARM_UP_RUNS = 3
MEGABYTE = 1e6


class Encoder(torch.nn.Module):
    """A model from `transformers`, with nothing but a tensor in and out."""

    def __init__(self, config: object) -> None:
        import transformers

        super().__init__()
        self.model = transformers.AutoModel.from_config(config, attn_implementation="sdpa")

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, use_cache=False).last_hidden_state


def with_tokens(config: object, shape: tuple[int, int]) -> tuple[torch.nn.Module, torch.Tensor]:
    return Encoder(config), torch.randint(config.vocab_size, shape)


def gpt2(is_tiny: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    from transformers import GPT2Config

    if is_tiny:
        return with_tokens(GPT2Config(n_embd=32, n_layer=1, n_head=2), (2, 16))
    return with_tokens(GPT2Config(), (8, 1024))


def bert(is_tiny: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    from transformers import BertConfig

    if is_tiny:
        config = BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
        return with_tokens(config, (2, 16))
    return with_tokens(BertConfig(), (32, 512))


def llama(is_tiny: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    from transformers import LlamaConfig

    layers, width, heads, shape = (1, 64, 4, (2, 16)) if is_tiny else (16, 2048, 32, (4, 2048))
    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    return with_tokens(config, shape)


def resnet(is_tiny: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    import timm

    # By default each block's last scale starts at 0, which would hide the block from the error check.
    model = timm.create_model("resnet10t" if is_tiny else "resnet50", num_classes=0, zero_init_last=False)
    images = torch.randn((2, 3, 32, 32) if is_tiny else (128, 3, 224, 224))
    return model.to(memory_format=torch.channels_last), images.contiguous(memory_format=torch.channels_last)


MODELS = {"gpt2": gpt2, "bert": bert, "llama": llama, "resnet": resnet}
NAMES = (*MODELS, "train")


class Measurement(NamedTuple):
    milliseconds: float
    first_call_seconds: float
    peak_bytes: int
    """Weights included."""
    error: float
    """The root mean square of the difference from an fp32 run, over that of the fp32 result."""


def seconds(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> float:
    start = time.perf_counter()
    function(x)
    if x.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, exact: torch.Tensor) -> Measurement:
    first_call = seconds(function, x)
    error = float((function(x).float().cpu() - exact).double().norm() / exact.double().norm())
    gc.collect()
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    times = [seconds(function, x) for _ in range(WARM_UP_RUNS + RUNS)][WARM_UP_RUNS:]
    peak = torch.cuda.max_memory_allocated() if x.is_cuda else 0
    return Measurement(statistics.median(times) * 1000, first_call, peak, error)


def print_kernel_times(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> None:
    """One call's kernels, in order."""
    with torch.profiler.profile() as profile:
        seconds(function, x)
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.start)
    # A kernel that is launched early waits for the one before it, which is not its own time.
    ends = [-math.inf, *(event.time_range.end for event in kernels)]
    times = [e.time_range.end - max(e.time_range.start, last) for e, last in zip(kernels, ends, strict=False)]
    print(f"  {len(kernels)} kernels take {sum(times) / 1000:.2f} ms; each in us:")
    print("  " + " ".join(f"{event.name[:24]}={us:.0f}" for event, us in zip(kernels, times, strict=True)))


def compiler(arguments: argparse.Namespace) -> Callable[..., Callable[..., torch.Tensor]]:
    return torch.compile(backend="hipgraph", mode="max-autotune" if arguments.autotune else None)


@torch.no_grad()
def benchmark(name: str, arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    with torch.device("cpu" if arguments.tiny else "cuda"):
        model, x = MODELS[name](arguments.tiny)
    model, x = model.eval().bfloat16(), x.bfloat16() if x.is_floating_point() else x
    torch.backends.cudnn.allow_tf32 = False
    exact = copy.deepcopy(model).float()(x.float() if x.is_floating_point() else x).cpu()

    def row(contestant: str, found: Measurement) -> None:
        memory = (
            f"{found.peak_bytes / MEGABYTE:6.0f} MB ({found.peak_bytes / eager.peak_bytes:.2f})" if x.is_cuda else ""
        )
        print(
            f"{name:7}{contestant:9}{found.milliseconds:8.2f} ms ({found.milliseconds / eager.milliseconds:.2f})"
            f"  first call {found.first_call_seconds:5.1f} s"
            f"  error {found.error:.2e} ({found.error / eager.error:.2f})  {memory}",
            flush=True,
        )

    eager = measure(model, x, exact)
    row("eager", eager)
    compiled = compiler(arguments)(model)
    with Report() as report:
        row("hipgraph", measure(compiled, x, exact))
    if report.left_out or len(report.plans) != 1:
        print(report)
    if arguments.explain:
        print(*(plan.explain() for plan in report.plans), sep="\n")
    if arguments.profile:
        print_kernel_times(compiled, x)
    if arguments.inductor:
        torch.compiler.reset()
        row("inductor", measure(torch.compile(model), x, exact))


def benchmark_training(arguments: argparse.Namespace) -> None:
    """GPT-2 at 8 x 1024 in bf16, with its dropout, head and loss: forward, backward and PyTorch's fused AdamW."""
    from transformers import GPT2Config, GPT2LMHeadModel

    def median_step(contestant: str, prepare: Callable[..., Callable[..., torch.Tensor]]) -> float:
        torch.compiler.reset()
        gc.collect()
        torch.manual_seed(0)
        config = GPT2Config(n_embd=32, n_layer=1, n_head=2) if arguments.tiny else GPT2Config()
        with torch.device("cpu" if arguments.tiny else "cuda"):
            model = GPT2LMHeadModel(config).bfloat16().train()
            tokens = torch.randint(config.vocab_size, (1, 8) if arguments.tiny else (8, 1024))
        model.loss_type = "ForCausalLM"
        optimizer, losses = torch.optim.AdamW(model.parameters(), fused=True), []
        loss_of = prepare(lambda tokens: model(tokens, labels=tokens, use_cache=False).loss)

        def step(tokens: torch.Tensor) -> None:
            loss = loss_of(tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        first_call = seconds(step, tokens)
        if tokens.is_cuda:
            torch.cuda.reset_peak_memory_stats()
        median = statistics.median([seconds(step, tokens) for _ in range(WARM_UP_RUNS + RUNS)][WARM_UP_RUNS:]) * 1000
        memory = f"{torch.cuda.max_memory_allocated() / MEGABYTE:6.0f} MB" if tokens.is_cuda else ""
        print(
            f"{'train':7}{contestant:9}{median:8.2f} ms ({median / (eager or median):.2f})"
            f"  first call {first_call:5.1f} s  loss {losses[0]:.3f} to {losses[-1]:.3f}  {memory}",
            flush=True,
        )
        if arguments.profile and contestant == "hipgraph":
            print_kernel_times(step, tokens)
        return median

    eager = 0.0
    eager = median_step("eager", lambda function: function)
    with Report() as report:
        median_step("hipgraph", compiler(arguments))
    if arguments.explain:
        print(report, *(plan.explain() for plan in report.plans), sep="\n")
    if arguments.inductor:
        median_step("inductor", torch.compile)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--inductor", action="store_true", help="also time PyTorch's own compiler")
    parser.add_argument("--autotune", action="store_true", help="let hipgraph time its candidate kernels")
    parser.add_argument("--explain", action="store_true", help="print what hipgraph built")
    parser.add_argument("--profile", action="store_true", help="print the time of each of hipgraph's kernels")
    parser.add_argument("--tiny", action="store_true", help="run tiny models on the CPU, to check this script")
    arguments = parser.parse_args(words)
    for unknown in set(arguments.names) - set(NAMES):
        parser.error(f"there is no model {unknown!r}; choose from {', '.join(NAMES)}")
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU; --tiny runs without one")

    print("In brackets: the figure divided by eager PyTorch's.")
    failed = []
    for name in arguments.names or NAMES:
        try:
            if name in MODELS:
                benchmark(name, arguments)
            else:
                benchmark_training(arguments)
        except Exception:
            traceback.print_exc(limit=-8)
            failed.append(name)
        torch.compiler.reset()
        gc.collect()
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
