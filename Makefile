PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo bench bench-gpu bench-steps test test-gpu lint install

demo: $(INSTALLED)
	$(BIN)/python examples/make_photos.py runs/photos
	$(BIN)/hotlap tune examples/scripts/transfer.py --budget 50 -- runs/photos

# Whole scripts: plain, fixed by hand and under hotlap. docs/benchmarks.md explains DATA.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/whole_jobs.py $(if $(DATA),--data "$(DATA)") $(OPTIONS)

# It needs no data and no network. docs/gpus.md has the options.
bench-gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu/main.py $(OPTIONS)

# The steps of image models. DATA is CIFAR-10's Python folder.
bench-steps: $(INSTALLED)
	$(BIN)/python benchmarks/race/main.py "$(DATA)" $(OPTIONS)

# Idle OpenMP threads would spin on the core that the other half of the tests is using.
test: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -m "not alone" -n 2 --dist worksteal
	$(BIN)/python -m pytest -m alone

# Most of the time goes on starting CUDA and compiling, which one process can't fill a GPU with.
test-gpu: $(INSTALLED)
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive TORCHINDUCTOR_COMPILE_THREADS=1 \
		$(BIN)/python -m pytest -m gpu -n logical --maxprocesses 8 --maxschedchunk 1

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
