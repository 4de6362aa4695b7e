"""Runs conformance cases on a backend in this process."""

import fnmatch

from hal_conformance._results import Request
from hal_conformance._session import Session


def results(backend, pattern="*", every=1, tiers=None, without=(), **request):
    session = Session(Request(**request), backend)
    recipes = [
        session.recipes[name] for name in fnmatch.filter(session.recipes, pattern) if not name.startswith(without)
    ]
    return (session.run(recipe) for recipe in recipes[::every] if tiers is None or recipe.tier in tiers)


def first_failure(backend, pattern="*", **options):
    return next((result for result in results(backend, pattern, **options) if result.status == "failed"), None)


def failures(found):
    return [f"{result.name}: {result.explain()}" for result in found if result.status == "failed"]
