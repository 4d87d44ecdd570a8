PYTHON ?= python3
export PYTHON

TESTS += test-python
LINTS += lint-python
.PHONY: wheel test-python lint-python python-venv

wheel: libclang python-venv
	runtime/python/check wheel $(TARGET)

test-python: libclang python-venv
	runtime/python/check test $(TARGET)

lint-python: python-venv
	runtime/python/check lint $(TARGET)

python-venv:
	@scripts/need "Python's venv module" '$(PYTHON) -c "import ensurepip"' python3-venv python3 python
