"""A plugin whose conformance report has cases that pass, fail and are unsupported."""

import hal
from hal_backends.reference import ReferenceBackend


class Wrong(ReferenceBackend):
    name = "released_wrong"
    capabilities = hal.Capabilities(dtypes=("bfloat16",))

    class plan_class(hal.BasePlan):
        def attend(self, call):
            call.out.zero_()

    def describe(self):
        return {**super().describe(), "driver": "1.0"}


@hal.hookimpl
def hal_backends():
    return [Wrong]
