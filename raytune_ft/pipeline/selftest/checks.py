"""The checks. Each says what it found, and raises if that is wrong."""

import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from raytune_ft.core.errors import Interrupted, RunError
from raytune_ft.core.files import read_rows
from raytune_ft.models.devices import Device
from raytune_ft.models.loading import load_model
from raytune_ft.pipeline.selftest.runs import Runs
from raytune_ft.speed.sampling.generator import Generator
from raytune_ft.stage.folder import StageFolder
from raytune_ft.stage.model_settings import ModelSpec
from raytune_ft.stage.records import StageResult

ALGORITHMS = ("cpt", "sft", "mcq", "dpo", "orpo", "kto", "reward", "grpo", "distill")
# The change in the weights is then a sum of gradients. Adam and clipping would both hide one of the wrong size.
_SGD = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.02, "lr_scheduler_type": "constant"}
_FLOAT32 = {"bf16": False, "fp16": False}


class DoesNotApply(Exception):
    """Says why this device has nothing to check."""


def fast_path(runs: Runs, kind: str, lora: bool = True) -> str:
    """In float32, where rounding can't hide a fault."""
    start = runs.adapter if lora else runs.model
    job = runs.job(kind, _SGD | _FLOAT32, model={"path": start, "dtype": "float32"}, lora={} if lora else None)
    return _compared(start, _on_fast_path(runs.run(job)), runs.run(job | {"speed": "off"}), "the plain path", 0.002)


def half_precision(runs: Runs) -> str:
    if runs.device.kind == "mps":
        raise DoesNotApply("MPS trains in float32")
    name, dtype = ("fp16", "float16") if runs.device.compute_dtype == torch.float16 else ("bf16", "bfloat16")
    exact = runs.job("sft", _SGD | _FLOAT32, model={"path": runs.adapter, "dtype": "float32"}, speed="off")
    half = runs.job("sft", _SGD | {name: True}, model={"path": runs.adapter, "dtype": dtype})
    return f"{name} {_compared(runs.adapter, _on_fast_path(runs.run(half)), runs.run(exact), 'float32', 0.1)}"


def sampler(runs: Runs) -> str:
    """Greedy answers. In 16 bits a near tie can send two of them apart, so there the model scores the sampler's."""
    prompts = [[*range(2, 40), *range(50 + row, 52 + 4 * row)] for row in range(6)]
    model = load_model(ModelSpec(path=runs.adapter, dtype="float32"), runs.device)
    answers = _sampled(model, prompts)
    expected = Generator(model, [1], 0, fast=False).generate(prompts, 24)
    _require(answers == expected, "its answers are not those of `generate`")
    model = load_model(ModelSpec(path=runs.adapter), runs.device)
    for precision in (nullcontext, runs.device.autocast):  # as GRPO samples, and as an evaluation does
        with precision():
            gap = max(map(partial(_below_the_best, model), prompts, _sampled(model, prompts)))
        _require(gap < 0.2, f"in {model.dtype} it chose a token whose logit is {gap:.2f} below the best")
    return f"{sum(map(len, answers))} tokens are those of `generate`"


def nf4(runs: Runs) -> str:
    """Against the same weights unpacked by the CPU, whose kernels are not the device's."""
    packed, unpacked = ModelSpec(path=runs.model, quantize="nf4"), runs.folder / "unpacked"
    load_model(packed, Device("cpu")).dequantize().save_pretrained(unpacked)
    ours = _on_fast_path(runs.run(runs.job("sft", _SGD, model=packed.model_dump())))
    theirs = runs.run(runs.job("sft", _SGD, model={"path": str(unpacked), "tokenizer": runs.model}))
    return _compared(None, ours, theirs, "the unpacked weights", 0.2)


def optimizer_8bit(runs: Runs) -> str:
    """On a GPU with bf16 the weights are in bf16 too, and so are rounded stochastically."""
    if runs.device.kind == "mps":
        raise DoesNotApply("bitsandbytes' optimizers are not used on MPS")
    dtype = "bfloat16" if runs.device.compute_dtype == torch.bfloat16 else "auto"
    train = {"max_steps": 4, "learning_rate": 3e-3}
    small = runs.job("sft", train | {"optim": "adamw_8bit"}, model={"path": runs.model, "dtype": dtype}, lora=None)
    losses = (_logged(runs.run(job), "loss") for job in (small, runs.job("sft", train, lora=None)))
    ours, usual = (each[0] - each[-1] for each in losses)
    found = f"the loss fell by {ours:.2f}, and by {usual:.2f} with 32-bit AdamW"
    _require(abs(ours - usual) < 0.1 * usual, found)
    return found


def algorithm(runs: Runs, kind: str) -> str:
    """With this device's defaults, and a held-out evaluation."""
    folder = _on_fast_path(runs.run(runs.job(kind, {}, {"validation": 0.25})))
    learned = all(weight.isfinite().all() and weight.any() for weight in _weights(folder.model).values())
    _require(learned, "some of the adapter's weights are not finite, or were never updated")
    scores = [value for name, value in _result(folder).metrics.items() if name.startswith("eval.")]
    _require(bool(scores) and None not in scores, "its held-out metrics are missing or not finite")
    return f"2 steps and an evaluation; the last loss is {_logged(folder, 'loss')[-1]:.3g}"


def resume(runs: Runs) -> str:
    """GRPO with dropout, since it depends on the optimizer's state, the order of rows and the random state."""
    train = {"max_steps": 3, "full_determinism": runs.device.kind == "cuda"}
    job, out = runs.job("grpo", train, lora={"dropout": 0.1}), runs.folder / "resumed"
    with ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        unbroken = runs.run(job)
        with suppress(Interrupted):
            runs.run(job, out, stop_after=2)
        resumed = runs.run(job, out)
    _require(resumed.progress().resumed_from == 2, "the run did not go on from its checkpoint")
    if runs.device.kind == "mps":  # which has no deterministic kernels
        return _compared(None, resumed, unbroken, "an unbroken run", 0.01)
    ours, theirs = _weights(resumed.model), _weights(unbroken.model)
    _require(all(map(torch.equal, ours.values(), theirs.values())), "the weights differ from an unbroken run's")
    return "the weights equal an unbroken run's, bit for bit"


def merge(runs: Runs) -> str:
    """By an export, which fails unless the merged model answers like the trained one."""
    export = {"export": {"kind": "export", "verify_prompts": 2}}
    result = _result(runs.run(runs.job("sft", {}, model=runs.adapter, stages=export)))
    _require(bool(result.verified), f"the export was not verified: {result.verification}")
    return "the merged model answers like the adapter"


CHECKS: dict[str, Callable[[Runs], str]] = {
    **{f"fast path, {kind}": partial(fast_path, kind=kind) for kind in ("sft", "dpo", "grpo")},
    "fast path, all weights": partial(fast_path, kind="sft", lora=False),
    "sampler": sampler,
    "16 bits": half_precision,
    "NF4": nf4,
    "8-bit optimizer": optimizer_8bit,
    **{kind: partial(algorithm, kind=kind) for kind in ALGORITHMS},
    "merge": merge,
    "resume": resume,
}


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise RunError(otherwise)


def _result(folder: StageFolder) -> StageResult:
    result = folder.result()
    assert result is not None
    return result


def _on_fast_path(folder: StageFolder) -> StageFolder:
    """A part that fails its start-up check falls back. A run would be right, but slower than it should be."""
    reason = _result(folder).fast_path_reason
    _require(reason is None, f"a run would fall back: {reason}")
    return folder


def _sampled(model: Any, prompts: list[list[int]]) -> list[list[int]]:
    generator = Generator(model, [1], 0)
    _require(generator.enabled, f"a run would fall back: {generator.reason}")
    _require(not generator.tree.own_layers, "a run would fall back: the sampler's own decoder failed its check")
    return generator.generate(prompts, 24)


@torch.no_grad()
def _below_the_best(model: Any, prompt: list[int], answer: list[int]) -> float:
    """The most by which a token of the answer has a lower logit than the model's own choice."""
    ids = torch.tensor([prompt + answer], device=model.device)
    logits = model(ids).logits[0, len(prompt) - 1 : -1].float()
    return (logits.amax(1) - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]).max().item()


def _logged(folder: StageFolder, name: str) -> list[float]:
    return [row[name] for row in read_rows(folder.metrics)]


def _weights(folder: Path | str) -> dict[str, Tensor]:
    [file] = Path(folder).glob("*.safetensors")
    return {name: weight.float() for name, weight in load_file(file).items()}


def _compared(start: str | None, ours: StageFolder, theirs: StageFolder, other_run: str, allowed: float) -> str:
    """The largest difference in a step's loss and in a tensor's update. Without a `start`, the adapter was new."""
    losses = zip(_logged(ours, "loss"), _logged(theirs, "loss"), strict=True)
    loss = max(abs(one - other) / max(1, abs(other)) for one, other in losses)
    found, expected = _weights(ours.model), _weights(theirs.model)
    before = _weights(start) if start else {name: torch.zeros(()) for name in expected if "lora_B" in name}
    errors = [(found[name] - expected[name]).norm() / (expected[name] - before[name]).norm() for name in before]
    gradient = torch.stack(errors).nan_to_num(math.inf).max().item()
    detail = f"against {other_run}, the loss differs by {loss:.0e} and the gradients by {gradient:.0e}"
    _require(
        loss <= allowed / 10 and gradient <= allowed, f"{detail}; the limits are {allowed / 10:.0e} and {allowed:.0e}"
    )
    return detail
