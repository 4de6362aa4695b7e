"""The process that holds the backend. It reads case names, and answers each with a line of JSON."""

import dataclasses
import faulthandler
import gc
import json
import os
import sys
import warnings

import hal
from hal_conformance._expect import summary
from hal_conformance._results import Request
from hal_conformance._session import Session


def serve() -> None:
    # The two pipes move aside, so that a backend may print, or read its input, without harm.
    orders, answers = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)

    def answer(**message: object) -> None:
        print(f"\n{json.dumps(message)}", file=answers, flush=True)

    try:
        with warnings.catch_warnings(record=True) as caught:
            session = Session(Request(**json.loads(sys.argv[1])))
        answer(
            backend=session.backend.name,
            device=str(session.backend.device),
            evidence=session.evidence,
            version=hal.__version__,
            environment=session.environment(),
            warnings=[str(warning.message) for warning in caught],
            cases={name: recipe.feature for name, recipe in session.recipes.items()},
        )
    except hal.HalError as error:
        answer(refused=str(error))
        return
    except Exception as error:
        answer(broken=summary(error))
        return
    gc.freeze()  # or each full collection walks all that torch has imported
    for name in orders:
        result = session.run(session.recipes[name.strip()])
        answer(**dataclasses.asdict(result), spent=result.status == "failed" and not session.still_works())


if __name__ == "__main__":
    serve()
