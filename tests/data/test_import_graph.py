from graphlib import TopologicalSorter

import grimp


def test_the_data_package_has_no_import_cycle():
    """grimp also counts imports inside functions and under TYPE_CHECKING."""
    graph = grimp.build_graph("poisonkit", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.find_descendants("poisonkit.data")}
    order = list(TopologicalSorter(imports).static_order())  # raises CycleError
    assert order.index("poisonkit.data.flat.parser") < order.index("poisonkit.data.dataset")
