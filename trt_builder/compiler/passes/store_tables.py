"""A table of sines that a block makes from its sizes alone is stored. Inductor would compute it anew for each token."""

from torch import Tensor, fx

from ...cuda.tables import TABLE
from .rewriting import aten, calls_of, is_call


def store_tables(module: fx.GraphModule) -> None:
    of_data, tables = set[fx.Node](), set[fx.Node]()
    for node in module.graph.nodes:
        read, is_a_size = node.all_input_nodes, not isinstance(node.meta.get("val"), Tensor | list | tuple)
        if not is_a_size and (node.op == "placeholder" or of_data.intersection(read)):
            of_data.add(node)
        elif is_call(node, aten.sin.default, aten.cos.default) or tables.intersection(read):
            tables.add(node)
    for spread in calls_of(module, aten.expand.default):
        if (table := spread.args[0]) in tables:
            with module.graph.inserting_before(spread):
                spread.update_arg(0, stored := module.graph.call_function(TABLE, (table,)))
            stored.meta = dict(table.meta)
