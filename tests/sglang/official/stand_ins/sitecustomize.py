"""With this folder on PYTHONPATH, SGLang's official wheel, which is built for CUDA, starts on a CPU.

SGLang imports the modules below whether or not it needs them. A stand-in has every name, and fails if one is called.
"""

import importlib.machinery
import sys

MISSING = ("torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class Absent(type):
    """A name in a missing module. It is a class, so that it can be derived from and used in annotations."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"{cls.__name__} is only a stand-in on this machine.")


class Finder:
    def find_spec(self, name, path, target=None):
        only_asking = sys._getframe(2).f_globals["__name__"] == "importlib.util"
        if name.startswith(MISSING) and not only_asking:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        if spec.name == "torchvision":
            from transformers.utils import is_torchvision_available

            is_torchvision_available()  # transformers keeps this answer, and would later take the stand-in for real

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(Absent(module.__name__, (), {}), name)


sys.meta_path.insert(0, Finder())
