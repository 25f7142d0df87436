"""Which cases of the costliest tests `make test` runs. `make test-more` runs the others."""

# Every n-th case of a test; 0 is none.
EVERY = {
    "bench/test_scaling.py::test_saved_bytes_on_every_backend": 0,
    "cases/test_kernels.py::test_odd_sizes": 5,
    "cases/test_pytorch.py::test_checkpointing": 3,
    "comm/test_overlap.py::test_happens_before": 3,
    "comm/test_overlap.py::test_late_transport": 5,
    "compat/test_opensora.py::test_acceptance": 7,
    "kernels/test_machine_code.py::test_every_kernel_compiles_for_sm_90_at_width_1152": 0,
    "kernels/test_machine_code.py::test_small_layers_with_options_compile": 0,
    "nn/test_drop_in_compile.py::test_a_converted_transformer_under_inductor": 2,
    "nn/test_drop_in_compile.py::test_one_graph_for_all_lengths": 0,
    "nn/test_drop_in_compile.py::test_one_graph_for_all_lengths_of_uneven_shards": 0,
    "ops/test_accuracy.py::test_block_over_random_cases": 5,
    "ops/test_accuracy.py::test_long_groups": 5,
    "ops/test_compile.py::test_one_graph_for_all_lengths_of_shards": 3,
    "ops/test_masks.py::test_bias_over_random_cases": 5,
    "ops/test_masks.py::test_every_backend_drops_the_same_weights_in_both_directions": 3,
    "ops/test_parallel.py::test_each_axis_with_global_positions": 5,
    "ops/test_strategies.py::test_dropout_masks_are_global": 5,
    "ops/test_strategies.py::test_random_calls": 5,
    "tools/test_commands.py::test_check_under_torchrun": 0,
}


def beyond(items):
    """Those of pytest's `items` that the quick run leaves out."""
    seen = dict.fromkeys(EVERY, 0)
    for item in items:
        name = item.nodeid.removeprefix("tests/").partition("[")[0]
        if name in EVERY and not item.get_closest_marker("slow"):
            if not EVERY[name] or seen[name] % EVERY[name]:
                yield item
            seen[name] += 1
