PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# The tests use parts of these that need no torchvision, which would bring another build of torch.
LITDATA := 'litdata==0.2.78'
# It goes into a folder of its own, because Accelerate imports all of timm wherever it finds that.
TIMM := 'timm==1.0.32'
# Likewise, because transformers imports it wherever it finds it.
TORCHAO := 'torchao==0.18.0'

# The packages hold thousands of modules that are never imported. Python compiles the others on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench minio mpi browser

demo: $(VENV)/.installed
	$(BIN)/paceline demo

# Some tests wait for timeouts, so a third process keeps two cores busy.
test: $(VENV)/.installed-dev minio mpi
	$(BIN)/pytest -n 3 --dist worksteal

# A real object store for the tests of buckets. Without micromamba they take a `minio` on the PATH, or else skip.
minio: $(VENV)/.installed
	test -x $(VENV)/minio/bin/minio || ! command -v micromamba || \
		micromamba create --yes --quiet --prefix $(abspath $(VENV))/minio --channel conda-forge minio-server || true

# Likewise Open MPI, for the test of mpirun_hostfile.
mpi: $(VENV)/.installed
	test -x $(VENV)/mpi/bin/mpirun || ! command -v micromamba || \
		micromamba create --yes --quiet --prefix $(abspath $(VENV))/mpi --channel conda-forge openmpi || true

# Debian's Chromium, for the test of the report's page, which skips without one. It changes the system, so only CI asks for it.
browser:
	command -v chromium || ! command -v apt-get || test "$$(id -u)" != 0 || \
		(apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium) || true

docs: $(VENV)/.installed-docs
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_code.py

bench: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet '$(TORCH)' -e '.[bench]'
	$(BIN)/python benchmarks/loaders.py
	$(BIN)/python benchmarks/collectives.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/checks.py
	$(BIN)/python benchmarks/checkpoint.py
	$(BIN)/python benchmarks/trainer.py
	$(BIN)/python benchmarks/protocol.py
	$(BIN)/python benchmarks/sharding.py
	$(BIN)/python benchmarks/sharded_bits.py
	$(BIN)/python benchmarks/long_sequences.py
	$(BIN)/python benchmarks/bigmodel.py
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/many_ranks.py
	$(BIN)/python benchmarks/on_failure.py
	$(BIN)/python benchmarks/chaos.py
	$(BIN)/python benchmarks/reproducible.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' -e .
	touch $@

$(VENV)/.installed-docs: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' -e '.[docs]'
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' -e '.[dev]'
	$(BIN)/pip install --quiet --no-compile --no-deps $(LITDATA)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(VENV)/apart $(TIMM)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(VENV)/apart-torchao $(TORCHAO)
	touch $@
