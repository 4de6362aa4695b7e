# The manual as a site, in build/docs/site. A broken link or anchor fails the build.

.PHONY: docs

docs: setup
	$(PYTHON) -m docs.site.build build/docs
