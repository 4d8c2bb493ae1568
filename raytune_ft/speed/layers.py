"""Gives a model's projections, gated MLPs, norms and rotary embeddings their fused forms, checked on one layer."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation
from transformers.models.llama import modeling_llama as llama

from raytune_ft.speed import checks
from raytune_ft.speed.attention import attention_modules
from raytune_ft.speed.elementwise import rms_norm, rotate
from raytune_ft.speed.projections import Activation, Projection

_SILU = Activation(nn.functional.silu, lambda *args, **out: torch.ops.aten.silu_backward.grad_input(*args, **out))
_GELU = Activation(
    partial(nn.functional.gelu, approximate="tanh"),
    lambda *args, **out: torch.ops.aten.gelu_backward.grad_input(*args, approximate="tanh", **out),
)
_ACTIVATIONS: dict[type, Activation] = {nn.SiLU: _SILU, SiLUActivation: _SILU, GELUTanh: _GELU}


class Fused:
    """Takes the place of one module's `forward`, and calls the plain one wherever the result could differ."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.fused(args[0]) if len(args) == 1 and not kwargs and args[0].ndim > 1 else None
        return self.plain(*args, **kwargs) if result is None else result

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def fused(self, x: Tensor) -> Tensor | None:
        raise NotImplementedError


class _Linear(Fused):
    """One of a projection's layers. The first computes all their outputs, and the others then collect theirs."""

    def __init__(self, module: Any, projection: Projection, waiting: dict[Any, tuple[Tensor, Tensor]]) -> None:
        super().__init__(module)
        self.projection, self.waiting = projection, waiting

    def fused(self, x: Tensor) -> Tensor | None:
        first, *others = self.projection.layers
        if self.module is not first:
            read, output = self.waiting.pop(self.module, (None, None))
            return output if read is x else None
        self.waiting.clear()
        if not self.projection.usable():
            return None
        if not others:
            return self.projection(x)
        own, *rest = self.projection(x).split(self.projection.widths, dim=-1)
        # Copies, since attention may keep the values, and a view would keep the queries with them.
        self.waiting.update({layer: (x, output.contiguous()) for layer, output in zip(others, rest, strict=True)})
        return own


class _GatedMLP(Fused):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.gate_up, self.down = Projection([module.gate_proj, module.up_proj]), Projection([module.down_proj])

    def fused(self, x: Tensor) -> Tensor | None:
        mlp = self.module
        # PEFT replaces the layers when it adds or unloads an adapter.
        same = [mlp.gate_proj, mlp.up_proj, mlp.down_proj] == self.gate_up.layers + self.down.layers
        if not (same and self.gate_up.usable() and self.down.usable()):
            return None
        return self.down(self.gate_up(x), _ACTIVATIONS[type(mlp.act_fn)])


class _Norm(Fused):
    def fused(self, x: Tensor) -> Tensor | None:
        weight = self.module.weight
        return rms_norm(x, weight, self.module.variance_epsilon) if x.dtype == weight.dtype else None


class _Attention(Fused):
    """The module's own code, in which the name of the rotary function stands for ours."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        own = inspect.unwrap(type(module).forward)
        names = own.__globals__ | {"apply_rotary_pos_emb": rotate}
        self.function = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A decorator, which is left out, renames this argument. A learned embedding would need a gradient.
        if "past_key_values" in kwargs or any(x.requires_grad for x in kwargs.get("position_embeddings") or ()):
            return self.plain(*args, **kwargs)
        return self.function(self.module, *args, **kwargs)


def fuse_layers(model: Any) -> str | None:
    """Returns the reason if they fail their check. A model may also have no layer that can be fused."""
    backbone = checks.decoder(checks.causal_lm(model))
    forwards = list(_forwards(backbone))
    if not forwards or not attention_modules(backbone):
        return None
    for module, *_ in plain_forwards(backbone):
        del module.forward
    try:
        run_layer = _first_layer_call(checks.causal_lm(model))
        plain = run_layer()
        for forward in forwards:
            forward.module.forward = forward
        differences = (checks.disagreement(model, *pair) for pair in zip(run_layer(), plain, strict=True))
        reason = next(filter(None, differences), None)
    except Exception as error:  # such as a model that changes a projection's output in place
        reason = f"{type(error).__name__}: {error}"
    if reason:
        for module, *_ in plain_forwards(backbone):
            del module.forward
    else:
        lm = checks.causal_lm(model)
        lm.train = partial(_set_mode, lm, [forward.module for forward in forwards])
    return reason and f"the fused layers failed their check on this model ({reason})"


def _set_mode(lm: Any, fused: list[nn.Module], mode: bool = True) -> Any:
    """At each change of mode Transformers chooses its hub kernels anew, which resets the `forward` of every norm."""
    forwards = {module: vars(module)["forward"] for module in fused if "forward" in vars(module)}
    type(lm).train(lm, mode)
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    return lm


def plain_forwards(model: Any) -> list[tuple[Any, str, Callable[..., Any]]]:
    """Each fused module, the attribute's name, and the forward that it had before."""
    forwards = (vars(module).get("forward") for module in model.modules())
    return [(forward.module, "forward", forward.plain) for forward in forwards if isinstance(forward, Fused)]


def _forwards(backbone: nn.Module) -> Iterator[Fused]:
    for attention in attention_modules(backbone):
        if _has_usual_rotation(attention) and not _is_patched(attention):
            yield _Attention(attention)
        for names in (("q_proj", "k_proj", "v_proj"), ("qkv_proj",), ("o_proj",), ("out_proj",)):
            if layers := _linear_layers(attention, names):
                projection = Projection(layers)
                waiting: dict[Any, tuple[Tensor, Tensor]] = {}
                yield from (_Linear(layer, projection, waiting) for layer in layers)
    for module in backbone.modules():
        if _is_patched(module):
            continue
        if _same_code(type(module).forward, llama.LlamaRMSNorm.forward):
            yield _Norm(module)
        elif _is_gated_mlp(module):
            yield _GatedMLP(module)


def _linear_layers(parent: nn.Module, names: tuple[str, ...]) -> list[Any]:
    """All of them or none."""
    layers = [getattr(parent, name, None) for name in names]
    bases = [getattr(layer, "base_layer", layer) for layer in layers]
    return (
        layers if all(type(base) is nn.Linear for base in bases) and not any(map(_is_patched, layers + bases)) else []
    )


def _same_code(one: Any, other: Any) -> bool:
    """A variant's clamp or threshold need not show in the check's small batch, so only the usual code is replaced."""

    def instructions(function: Any) -> Any:
        if isinstance(function, nn.Module):  # the `kernels` package wraps a function so
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
        code = getattr(function, "__code__", None)
        return code and (code.co_code, code.co_names, [each for each in code.co_consts if each != function.__doc__])

    return instructions(one) is not None and instructions(one) == instructions(other)


def _is_gated_mlp(module: Any) -> bool:
    usual = _same_code(type(module).forward, llama.LlamaMLP.forward) and type(module.act_fn) in _ACTIVATIONS
    return usual and bool(_linear_layers(module, ("gate_proj", "up_proj", "down_proj")))


def _has_usual_rotation(attention: Any) -> bool:
    names = getattr(inspect.unwrap(type(attention).forward), "__globals__", {})
    return all(_same_code(names.get(name), vars(llama)[name]) for name in ("apply_rotary_pos_emb", "rotate_half"))


def _is_patched(module: Any) -> bool:
    return "forward" in vars(module) and not isinstance(module.forward, Fused)


class _LayerReached(Exception):
    """Ends a forward pass whose later layers are not needed."""


def _first_layer_call(lm: Any) -> Callable[[], list[Tensor]]:
    """A function that gives the first decoder layer's output and gradients on a small batch."""
    attention = attention_modules(checks.decoder(lm))[0]
    layer = next(module for module in lm.modules() if attention in module.children())
    input_ids, calls = checks.probe_batch(lm)[0][:1], []

    def keep_call(_: nn.Module, *call: Any) -> None:
        calls.append(call)
        raise _LayerReached

    with checks.undisturbed(lm), layer.register_forward_pre_hook(keep_call, with_kwargs=True), suppress(_LayerReached):
        lm.base_model(input_ids=input_ids, position_ids=torch.ones_like(input_ids).cumsum(1), use_cache=False)
    (hidden, *args), kwargs = calls[0]
    inputs = [hidden.detach().requires_grad_(), *(weight for weight in layer.parameters() if weight.requires_grad)]

    def run_layer() -> list[Tensor]:
        torch.clear_autocast_cache()  # it may hold weights that were cast without a gradient
        with checks.undisturbed(lm), torch.enable_grad():
            output = layer(inputs[0], *args, **kwargs)
            output = output[0] if isinstance(output, tuple) else output
            gradients = torch.autograd.grad(output.float().sin().sum(), inputs, materialize_grads=True)
        return [output.detach()[0], gradients[0][0], torch.cat([each.flatten() for each in gradients])[None]]

    return run_layer
