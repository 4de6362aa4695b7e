# `make wheel` leaves an sdist in dist/, and the manylinux wheel built from it. It needs neither torch nor `make setup`.

.PHONY: wheel

WHEEL_PYTHON ?= python3
WHEEL_BUILD := $(CURDIR)/build/wheel

# Python's own command for linking may hold its folder as an rpath. auditwheel gives the oldest tag that is true.
wheel:
	rm -rf "$(WHEEL_BUILD)" dist/kv_hal-*
	$(WHEEL_PYTHON) -m venv "$(WHEEL_BUILD)"
	"$(WHEEL_BUILD)/bin/python" -m pip install --quiet build 'auditwheel>=6.4' patchelf
	HAL_MANYLINUX=1 LDCXXSHARED="$(CXX) -shared" "$(WHEEL_BUILD)/bin/python" -m build --outdir "$(WHEEL_BUILD)/dist"
	PATH="$(WHEEL_BUILD)/bin:$$PATH" auditwheel repair --wheel-dir dist "$(WHEEL_BUILD)"/dist/*.whl
	mv "$(WHEEL_BUILD)"/dist/*.tar.gz dist/
