"""Report the build and the device, and check each kernel against its reference."""

import argparse
import importlib.metadata
import platform
from collections.abc import Callable

import torch
from torch import Tensor

from d2f_ext import ops
from d2f_ext.cli.devices import usable_device
from d2f_ext.ops import layers, native, reference
from d2f_ext.ops.logits import draw_seed
from d2f_ext.ops.rule import CommitRule
from d2f_ext.ops.spans import block_causal_spans

HALF_TYPES = (torch.bfloat16, torch.float16)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=usable_device, help="default: the CPU and every GPU")


def require_close(result: Tensor, exact: Tensor, tolerance: float) -> None:
    error = ((result.cpu().double() - exact.cpu()).abs().max() / exact.abs().max()).item()
    if not error <= tolerance:
        raise ArithmeticError(f"relative error {error:.1e} is above {tolerance:.1e}")


def require_equal(tokens: Tensor, expected: Tensor) -> None:
    if wrong := int((tokens.cpu().flatten() != expected).sum()):
        raise ArithmeticError(f"{wrong} of {len(expected)} tokens differ")


def check_attention(device: torch.device) -> None:
    for dtype in HALF_TYPES:
        for size, queries, keys in ((64, 300, 300), (128, 37, 1100)):
            q = torch.randn(1, 7, queries, size).to(dtype)
            k, v = torch.randn(2, 1, 1, keys, size).to(dtype)
            inputs = q.to(device), k.to(device), v.to(device)
            result = ops.block_causal_attention(*inputs, block_size=13, prompt_len=50)
            spans = block_causal_spans(queries, keys, 13, 50, "cpu")
            exact = reference.attention(q.double(), k.double(), v.double(), spans)
            require_close(result, exact, torch.finfo(dtype).eps)


def check_commit(device: torch.device) -> None:
    logits, masks = (4 * torch.randn(2, 8, 50_257)).bfloat16(), torch.zeros(2, 8, dtype=torch.int64)
    for top_p in (1.0, 0.9):
        result = ops.commit(
            logits.to(device), masks.to(device), mask_token_id=0, threshold=0.5, top_p=top_p
        )
        rule = CommitRule(0, threshold=0.5, top_p=top_p)
        tokens, _, measures = reference.commit(logits, masks.flatten(), rule)
        require_equal(result.tokens, tokens)
        require_close(torch.stack(result[2:], dim=-1).flatten(0, 1), measures[:, :3], 1e-5)


def check_sampling(device: torch.device) -> None:
    logits, generator = 2 * torch.randn(16, 50_257), torch.Generator()
    for top_k, top_p in ((0, 1.0), (500, 0.9)):
        seed = draw_seed(torch.device("cpu"), generator.manual_seed(0))
        tokens = ops.sample_categorical(
            logits.to(device), top_k=top_k or None, top_p=top_p, generator=generator.manual_seed(0)
        )
        require_equal(tokens, reference.sample(logits, seed, 1.0, top_k, top_p))


def check_layers(device: torch.device) -> None:
    for dtype in HALF_TYPES:
        x, angles = torch.randn(5, 4, 64).to(dtype), torch.randn(5, 32)
        rotation, slots = torch.stack([angles.cos(), angles.sin()], dim=1), torch.randperm(5)
        results = []
        for module, own in ((layers, x.to(device, copy=True)), (reference, x.double())):
            flat, cache = own.flatten(1), own.new_empty(2, 1, 5, 64)
            normed = module.add_rms_norm(flat.clone(), flat, flat[0], 1e-6)
            gated = module.swiglu(own.view(5, 2, -1))
            module.rotate_and_cache(own, rotation.to(own.device), slots.to(own.device), cache)
            results.append((normed, gated, own[:, :2], cache))
        for result, exact in zip(*results, strict=True):
            require_close(result, exact, 2 * torch.finfo(dtype).eps)


CHECKS: dict[str, Callable[[torch.device], None]] = {
    "attention": check_attention,
    "commit": check_commit,
    "sampling": check_sampling,
    "layers": check_layers,
}
ONLY_ON_GPUS = ("attention", "layers")


def describe_build() -> None:
    versions = {name: importlib.metadata.version(name) for name in ("d2f_ext", "transformers")}
    print(
        f"d2f_ext {versions['d2f_ext']} with Python {platform.python_version()}, "
        f"torch {torch.__version__} and transformers {versions['transformers']}"
    )
    build = native.module
    if build.with_cuda:
        print(f"build: CUDA {build.cuda_version} for {build.cuda_architectures}")
    else:
        print("build: CPU kernels only; install again with nvcc at hand for the CUDA ones")
    if not build.with_openmp:
        print("build: without OpenMP, so the CPU kernels use one thread")
    if not torch.cuda.is_available():
        print("torch sees no GPU")


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    if device.type != "cuda":
        return "no kernels of ours"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"


def run(arguments: argparse.Namespace) -> int:
    describe_build()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    failures = 0
    for device in [arguments.device] if arguments.device else [torch.device("cpu"), *gpus]:
        print(f"device {device}: {describe_device(device)}")
        for name, check in CHECKS.items():
            torch.manual_seed(0)
            try:
                check(device)
                kernels = native.kernels_for(device)
                ours = kernels is not None and (kernels.on_gpu or name not in ONLY_ON_GPUS)
                print(f"  {name:10} ok ({'compiled kernel' if ours else 'PyTorch'})")
            except (ArithmeticError, RuntimeError) as error:
                failures += 1
                print(f"  {name:10} FAILED: {error}")
    return int(failures > 0)
