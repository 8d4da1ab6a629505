PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo bench bench-gpu bench-inference bench-jobs test test-gpu lint install

demo: $(INSTALLED)
	@set -e; run=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/hotlap tune resnet20 --budget 180 --out $$run-train; \
	$(BIN)/hotlap tune resnet20 --mode infer --batch-size 1 --budget 120 --out $$run-infer; \
	echo; echo "Training report:  $$run-train/report.html"; \
	echo "Inference report: $$run-infer/report.html"

# DATA is CIFAR-10's Python folder. docs/benchmarks.md has the options.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/race/main.py "$(DATA)" $(OPTIONS)

# It needs no data and no network. docs/gpus.md has the options.
bench-gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu/main.py $(OPTIONS)

# Whole scripts: plain, fixed by hand and under hotlap. OPTIONS=--help lists the options.
bench-jobs: $(INSTALLED)
	$(BIN)/python benchmarks/whole_jobs.py $(OPTIONS)

# The same for scripts that generate or embed.
bench-inference: $(INSTALLED)
	$(BIN)/python benchmarks/inference_jobs.py $(OPTIONS)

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
