.PHONY: docs figures

# The manual as a site, in build/docs/site. A broken link or anchor fails the build.
docs: setup
	$(PYTHON) -m docs.site.build build/docs

# Measures every figure of the manual, and writes its tables and charts. TABLES="store transfer" measures only those.
# It needs an idle machine with 12 GB of memory, redis-server, and what peers.mk needs.
figures: setup
	$(PYTHON) -m benchmarks.figures $(TABLES)
