"""Traces a function of tensors and compiles it into fused kernels."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten, tree_unflatten

from poisonkit.engine.backends.base import Backend

Result = TypeVar("Result")
CompiledGraphs = dict[str, Callable[..., Any]]  # by the graph's source code


class CompilationError(Exception):
    """This machine cannot compile: it lacks a C++ compiler or Triton, or its GPU is too old."""


def compile_function(
    function: Callable[[], Result], backend: Backend, compiled_graphs: CompiledGraphs
) -> Callable[[], Result]:
    """Compile `function`, which changes no state, reusing an entry of `compiled_graphs` if it has the same graph.

    Tracing first puts the backward passes into the same graph as the losses. It also gives Dynamo new code for
    every population, so no study meets its limit on recompilations. PyTorch keeps the kernels between processes.
    """
    from torch._dynamo.exc import ShortenTraceback
    from torch.fx.experimental.proxy_tensor import make_fx

    structures = []

    def compute_flat_result() -> list[Tensor]:
        leaves, structure = tree_flatten(function())
        structures.append(structure)
        return leaves

    graph = make_fx(compute_flat_result)()
    inputs = _convert_constants_to_inputs(graph)
    if graph.code not in compiled_graphs:
        scheduled = backend.schedule_graph(graph, inputs)
        compiled_graphs[graph.code] = torch.compile(scheduled.forward, fullgraph=True, dynamic=False)
    compiled = compiled_graphs[graph.code]

    @torch.no_grad()  # compiled code is specific to this mode, which each thread has for itself
    def run_compiled() -> Result:
        return tree_unflatten(compiled(*inputs), structures[0])

    try:
        run_compiled()
    except ShortenTraceback as error:
        if isinstance(cause := getattr(error, "inner_exception", None), torch.OutOfMemoryError):
            raise cause from None
        raise CompilationError(str(error).splitlines()[0]) from error
    return run_compiled


def _convert_constants_to_inputs(module: fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that the traced function closed over into arguments, and return them."""
    graph, placeholders = module.graph, dict[Tensor, fx.Node]()
    first_node = next(iter(graph.nodes))
    with graph.inserting_before(first_node):
        attributes = [node for node in graph.nodes if node.op == "get_attr"]
        for node in attributes:
            tensor = getattr(module, node.target)
            if tensor not in placeholders:
                placeholders[tensor] = graph.placeholder(f"input_{len(placeholders)}")
            node.replace_all_uses_with(placeholders[tensor])
    for node in attributes:
        graph.erase_node(node)
    module.recompile()
    return list(placeholders)
