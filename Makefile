PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
# One rank per GPU, or two on the CPU.
RANKS = $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count() or 2)")

.PHONY: demo test test-more test-compiled test-slow test-install test-oldest lint audit gpu-report

demo: .venv/runtime
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node $(RANKS) examples/video_block.py

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'not slow and not more'

test-more: .venv/dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m more

# The kernels as a GPU gets them: compiled for sm_90, then executed by tests/ptxrun.
test-compiled: .venv/dev
	TRITON_INTERPRET=0 $(BIN)/pytest -q -n 2 --dist loadgroup tests/compiled

test-slow: .venv/dev
	$(BIN)/pytest -q -m slow

# A wheel and a git+file:// install, each in an environment of its own.
test-install: .venv/dev
	$(BIN)/pytest -q -m slow tests/test_install.py

test-oldest: .venv-oldest/ready
	$(OLDEST)/pytest -q -n 2 --dist loadfile $(shell cat .ci/oldest-tests)

audit: .venv/runtime
	$(BIN)/python -m bench compile --arch sm_90

# With the machine's own Python: it installs nothing. STAGES="check tests" picks stages.
gpu-report:
	$(PYTHON) -m bench gpu_report $(STAGES)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A CUDA build of torch pins its own Triton, so ours is pinned only where torch brings none.
.venv/runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	grep -v '^triton' constraints.txt > .venv/constraints.txt
	$(BIN)/pip install -q -c .venv/constraints.txt torch
	$(BIN)/pip show -q triton 2> /dev/null || [ "$$(uname)" != Linux ] || \
		$(BIN)/pip install -q -c constraints.txt triton
	$(BIN)/pip install -q -c .venv/constraints.txt -e .
	touch $@

.venv/dev: .venv/runtime
	$(BIN)/pip install -q -c .venv/constraints.txt -e '.[dev]'
	touch $@

.venv-oldest/ready: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	$(OLDEST)/pip install -q -c constraints-oldest.txt -e . pytest pytest-xdist safetensors
	touch $@
