"""Stand-ins for the devices that the tests don't have. They run our code for a device, but none of its kernels."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib.resources import files
from types import SimpleNamespace
from unittest import mock

import torch
import yaml
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainingArguments

from raytune_ft.models.devices import Device
from raytune_ft.speed.sampling import blocks

# Autocast runs these in float32 on CUDA, but not on a CPU.
_WIDENED_ON_CUDA = (
    *("softmax.int", "log_softmax.int", "pow.Tensor_Scalar", "rsqrt", "exp", "log", "softplus", "logsumexp"),
    *("sum", "sum.dim_IntList", "cumsum", "layer_norm", "linalg_vector_norm"),
)
# After each of these the host waits for a GPU, since it needs a value or a size that depends on the data.
_SYNCS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "unique_consecutive"}
_ON_THE_HOST = {"raytune_ft.evaluation.agreement"}  # modules that move their tensors to main memory first


@contextmanager
def as_cuda(dtype=torch.bfloat16):
    """The CPU passes for a GPU that computes in `dtype`: float16 is a T4, with loss scaling."""
    card = SimpleNamespace(name="stand-in", total_memory=16 << 30, major=8 if dtype == torch.bfloat16 else 7, minor=5)
    answers = {
        "is_available": True,
        "is_bf16_supported": dtype == torch.bfloat16,
        "current_device": "cpu",
        "device_count": 1,
        "get_device_properties": card,
        "get_device_capability": (card.major, card.minor),
        "mem_get_info": (card.total_memory, card.total_memory),
        "get_per_process_memory_fraction": 1.0,
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), 0),
        **dict.fromkeys(("synchronize", "reset_peak_memory_stats", "set_per_process_memory_fraction"), None),
    }
    autocast, start, to = torch.autocast.__init__, Accelerator.__init__, torch.Tensor.to

    def autocast_on_cpu(self, device_type, *arguments, **options):
        autocast(self, "cpu" if device_type == "cuda" else device_type, *arguments, **options)

    def start_with_loss_scaling(self, *arguments, **options):
        start(self, *arguments, **options)
        if self.mixed_precision == "fp16":
            self.native_amp, self.scaler = True, torch.amp.GradScaler("cpu")

    def to_cpu(self, *arguments, **options):
        return to(self, *("cpu" if isinstance(each, str) else each for each in arguments), **options)

    with _standing_in("cuda", torch.cuda, answers) as stack:
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", autocast_on_cpu))
        stack.enter_context(mock.patch.object(Accelerator, "__init__", start_with_loss_scaling))
        stack.enter_context(mock.patch.object(torch.Tensor, "to", _for_our_code(to_cpu, to)))
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in _WIDENED_ON_CUDA:
            library.impl(name, partial(_in_float32, getattr(torch.ops.aten, name.partition(".")[0])), "AutocastCPU")
        yield


@contextmanager
def as_mps():
    """The CPU passes for an Apple GPU, which has no float64 and lacks some operators."""
    answers = dict.fromkeys(("current_allocated_memory", "driver_allocated_memory"), 0)
    answers |= dict.fromkeys(("empty_cache", "synchronize", "set_per_process_memory_fraction"))
    with _standing_in("mps", torch.mps, answers | {"recommended_max_memory": 16 << 30}), _LimitsOfMps():
        yield


class Operators(TorchDispatchMode):
    """Counts the operators that compute, by name, and the places where the host would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.counts, self.syncs = Counter(), Counter()

    def __enter__(self):
        tolist = torch.Tensor.tolist

        def counted(tensor):
            self.syncs[_caller()] += 1
            return tolist(tensor)

        self._patch = mock.patch.object(torch.Tensor, "tolist", counted)  # on a CPU it runs no operator
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        self.counts[name] += not operator.is_view
        by_mask = name.startswith("index") and any(getattr(x, "dtype", 0) is torch.bool for x in tree_leaves(args[1]))
        if name in _SYNCS or by_mask:
            self.syncs[_caller()] += 1
        return operator(*args, **kwargs or {})


@contextmanager
def _standing_in(kind, module, answers):
    """Only our own code is deceived. The libraries go on seeing a CPU, and so choose kernels that it has."""
    settle, fork_rng = TrainingArguments.__post_init__, torch.random.fork_rng

    def settle_on_cpu(self):
        self.use_cpu, self.dataloader_pin_memory = True, False
        settle(self)

    changes = [
        (Device, "best", classmethod(lambda cls: cls(kind))),
        (Device, "place", torch.device("cpu")),
        (blocks, "_CPU", blocks._GPU),
        (TrainingArguments, "__post_init__", settle_on_cpu),
        (torch.random, "fork_rng", lambda *_, **options: fork_rng([], enabled=options.get("enabled", True))),
        (torch.Tensor, "is_cpu", property(_for_our_code(lambda _: False, torch.Tensor.is_cpu.__get__))),
        (torch.Tensor, f"is_{kind}", property(_for_our_code(lambda _: True, lambda _: False))),
    ]
    for name, answer in answers.items():
        changes.append((module, name, _for_our_code(lambda *_, answer=answer, **__: answer, getattr(module, name))))
    with ExitStack() as stack:
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        yield stack


def _for_our_code(ours, theirs):
    def either(*arguments, **options):
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("raytune_ft.")
        return (ours if is_ours else theirs)(*arguments, **options)

    return either


def _in_float32(operator, x, *arguments, **options):
    def widened(each):
        return each.float() if getattr(each, "dtype", None) in (torch.float16, torch.bfloat16) else each

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        return operator(widened(x), *map(widened, arguments), **options)


def _caller():
    """The nearest module outside torch and this file."""
    frame = sys._getframe()
    while (name := frame.f_globals.get("__name__", "")) == __name__ or name.startswith("torch."):
        frame = frame.f_back
    return name


class _LimitsOfMps(TorchDispatchMode):
    """For operators that our own code calls. Those of the libraries may have been chosen for a CPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_double = getattr(result, "dtype", None) is torch.float64
        lacking = operator.namespace in ("mkldnn", "quantized") or operator.name() in _missing_on_mps()
        if (is_double or lacking) and (caller := _caller()).startswith("raytune_ft.") and caller not in _ON_THE_HOST:
            raise NotImplementedError(f"MPS has no {'float64' if is_double else operator}, which {caller} uses")
        return result


@cache
def _missing_on_mps():
    """By torch's own table of its kernels."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry):
        kernels = entries.get(entry.get("structured_delegate"), {}).get("dispatch", {}) | entry.get("dispatch", {})
        keys = {key for names in kernels for key in names.split(", ")}
        return not keys or "MPS" in keys or any(key.startswith("Composite") for key in keys)

    # Torch picks the CPU's attention kernel beneath our call, where MPS has its own.
    return {f"aten::{name}" for name, entry in entries.items() if not has_kernel(entry) and "for_cpu" not in name}
