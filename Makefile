PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
# One rank per GPU, or two on the CPU.
RANKS = $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count() or 2)")

.PHONY: demo test test-more test-compiled test-slow test-sample test-install test-oldest lint
.PHONY: audit audit-oldest
.PHONY: gpu-report gpu-tests gpu-tune gpu-publish test-rehearsal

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

# Another sample for each commit. What it leaves out has its own target, or takes minutes.
SEED ?= $(shell git rev-parse HEAD)
test-sample: .venv/dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow --sample 20 --sample-seed $(SEED) \
		--ignore tests/test_install.py --ignore tests/bench --ignore tests/test_soak.py \
		-k 'not (full_size or interpret_also_compiles or compiled_whole and inductor)'

# A wheel and a git+file:// install, each in an environment of its own.
test-install: .venv/dev
	$(BIN)/pytest -q -m slow tests/test_install.py

test-oldest: .venv-oldest/ready
	$(OLDEST)/pytest -q -n 2 --dist loadfile -m 'not slow and not more' $(shell cat .ci/oldest-tests)

audit: .venv/runtime
	$(BIN)/python -m bench compile --arch sm_90

audit-oldest: .venv-oldest/ready
	$(OLDEST)/python -m bench compile --arch sm_90

# With the machine's own Python: they install nothing, and each ends within nine minutes.
# STAGES="check tests" picks stages, and OPTIONS=--rehearse runs small sizes on the CPU.
gpu-report:
	$(PYTHON) -m bench gpu_report $(STAGES) $(OPTIONS)

gpu-tests:
	$(PYTHON) -m bench gpu_report $(or $(STAGES),all-tests) $(OPTIONS)

gpu-tune:
	$(PYTHON) -m bench gpu_report $(or $(STAGES),all-tuning) $(OPTIONS)

# Needs no GPU. FROM names the folders that the three above wrote.
gpu-publish: .venv/runtime
	$(BIN)/python -m bench publish $(FROM) $(OPTIONS)

# All four on the CPU, under the oldest versions: those are what GPU machines tend to have.
test-rehearsal: .venv-oldest/ready
	$(OLDEST)/pytest -q -m slow tests/bench/test_gpu_rehearsal.py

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
	$(OLDEST)/pip install -q -c constraints-oldest.txt -e . diffusers pytest pytest-xdist safetensors
	touch $@
