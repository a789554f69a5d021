"""FlexAttention's score_mod and mask_mod as a variant: Lua text, and the inputs that it declares.

A mod runs anew for each call, so nothing that it captures can be stale. Equal texts share a kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashgen._mod_operations import Traced
from flashgen._mod_script import Script, Term, Untraceable

Mod = Callable[..., Any]
_EXPLAINS_BREAKS = torch.__version__ >= (2, 8)
_SIGNATURES = {"score": "score, b, h, q_idx, kv_idx", "mask": "b, h, q_idx, kv_idx"}


def _function(script: Script, name: str, mod: Mod, query: str) -> str:
    """The Lua function `name`."""
    if not callable(mod):
        wanted = f"a function of ({_SIGNATURES[name]})"
        raise TypeError(f"{name}_mod is a {type(mod).__name__}; it must be {wanted}")
    scoring = name == "score"
    script.begin(differentiable=scoring)
    terms = [Term(x, torch.int64, natural=True) for x in ("b", "h", query, "k")]
    terms = [Term("s", torch.float32), *terms] if scoring else terms
    try:
        returned = mod(*[Traced(script, term) for term in terms])
        result = Traced.term_of(script, returned)
        if (result.dtype == torch.bool) == scoring:
            wanted = "a number" if scoring else "a boolean"
            raise Untraceable(f"it returns {result.dtype}, and must return {wanted}")
    except Untraceable as error:
        raise ValueError(f"{name}_mod cannot be traced: {error}") from error
    body = "".join(f"  {line}\n" for line in ("local x = {}", *script.lines))
    return f"function {name}({'s, ' * scoring}b, h, q, k)\n{body}  return {result.text}\nend\n"


def _trace(
    score_mod: Mod | None, mask_mod: Mod | None, device: torch.device | None, query: str
) -> tuple[str, dict[str, float | Tensor]]:
    script, mods = Script(device), {"score": score_mod, "mask": mask_mod}
    functions = [_function(script, name, f, query) for name, f in mods.items() if f is not None]
    return "".join(script.declarations + functions), script.inputs


# Unlike torch.compiler.disable, this imports the compiler only when it is first called.
_trace_uncompiled = torch._disable_dynamo(_trace)


def trace(
    score_mod: Mod | None, mask_mod: Mod | None, device: torch.device | None, query: str
) -> tuple[str, dict[str, float | Tensor]]:
    """`query` is the Lua for q_idx. Captured tensors without axes move to `device`."""
    if _EXPLAINS_BREAKS and torch.compiler.is_compiling():
        torch._dynamo.graph_break(
            msg="flashgen traces score_mod and mask_mod outside the graph. For one whole graph, "
            "call flashgen.trace_mods before it, and pass its result as variant and inputs."
        )
    traced: tuple[str, dict[str, float | Tensor]]
    traced = _trace_uncompiled(score_mod, mask_mod, device, query)
    return traced


def trace_mods(
    score_mod: Mod | None = None, mask_mod: Mod | None = None
) -> tuple[str, dict[str, float | Tensor]]:
    """Returns the `variant` and the `inputs` that compute what these FlexAttention mods do now.

    attention(score_mod=..., mask_mod=...) does this itself, for each call. The text also serves
    torch.compile(fullgraph=True), the tuner, packs and the C library.
    """
    if score_mod is None and mask_mod is None:
        raise ValueError("give a score_mod, a mask_mod or both")
    return trace(score_mod, mask_mod, None, "q")
