# `make demo` and `make test` do all the set-up. To work in an environment that already has the
# package installed, pass its interpreter: make test PYTHON=python
PYTHON ?= .venv/bin/python
INSTALLED := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)
CSRC := $(shell find csrc -type f)

.PHONY: install demo test lint docs bench gpu-check install-check clean

install: $(INSTALLED)

.venv/installed: pyproject.toml setup.py constraints.txt $(CSRC)
	test -x $(PYTHON) || python3 -m venv .venv
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	rm -rf runs/demo
	$(PYTHON) -m dcgp_cuda train digits --out runs/demo --minutes 1
	$(PYTHON) -m dcgp_cuda evaluate runs/demo digits

# Two workers share the cores, so torch's idle threads must not spin. A worker that has finished
# takes over half of the tests that the other has left.
test: install
	OMP_WAIT_POLICY=PASSIVE $(PYTHON) -m pytest -q --numprocesses 2 --dist worksteal

lint: install
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as run; run()' --no-logo

docs: install
	$(PYTHON) -m mkdocs build

bench: install
	$(PYTHON) -m bench.run

gpu-check: install
	$(PYTHON) -m bench.gpu_check $(STAGES) $(if $(MINUTES),--minutes $(MINUTES)) $(if $(CIFAR),--cifar $(CIFAR))

install-check:
	python3 scripts/check_install.py

clean:
	rm -rf build dcgp_cuda/*.so .venv/installed
