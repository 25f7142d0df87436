"""Small inputs of the kinds that broke other attention libraries, one test name per kind.

These kinds are tested beside the code that they concern:

    Empty segment       nn/test_modules.py::test_cross_attention, ops/test_flash.py
    Causal alignment    ops/test_accuracy.py::test_keys_and_scales, ops/test_flash.py
    Tuning changes      tools/test_tuning.py::test_auto_uses_the_winners_and_results_do_not_change
    Tuning stalls       kernels/test_machine_code.py::test_token_counts_cause_few_compilations
    Small shared memory kernels/test_machine_code.py::test_what_the_tests_interpret_also_compiles
    opcheck             ops/test_compile.py::test_opcheck
    Wrapped projection  nn/test_modules.py::test_lora, nn/test_modules.py::test_self_attention
"""
