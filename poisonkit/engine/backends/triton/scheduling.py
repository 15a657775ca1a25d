"""Reorders a traced update so that MLP passes that do not depend on each other run in parallel."""

import json
import operator
from collections import defaultdict

from torch import fx

from poisonkit.engine.backends.triton.passes import RUN_PASSES


def merge_independent_passes(module: fx.GraphModule) -> fx.GraphModule:
    """Merge the calls of `RUN_PASSES` that have equally many passes before them. `module` must be functional."""
    module.graph.eliminate_dead_code()
    *nodes, output_node = module.graph.nodes
    depths: dict[fx.Node, int] = {}
    levels = defaultdict(list)
    for node in nodes:
        source_depths = (depths[source] + (source.target is RUN_PASSES) for source in node.all_input_nodes)
        depths[node] = max(source_depths, default=0)
        levels[depths[node]].append(node)
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for depth in sorted(levels):
        calls = [node for node in levels[depth] if node.target is RUN_PASSES]
        for node in levels[depth]:
            if node.target is not RUN_PASSES and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        if calls:
            tensors = [copies[tensor] for call in calls for tensor in call.args[0]]
            descriptions = json.dumps([item for call in calls for item in json.loads(call.args[1])])
            merged, offset = graph.call_function(RUN_PASSES, (tensors, descriptions)), 0
            for call in calls:
                for user in call.users:
                    copies[user] = graph.call_function(operator.getitem, (merged, offset + user.args[1]))
                offset += len(call.meta["val"])
    graph.node_copy(output_node, copies.__getitem__)
    return fx.GraphModule(module, graph)
