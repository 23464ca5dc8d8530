import pytest
from jax._src import compiler

from graphdbg.backends.jax.intercept import call

_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@pytest.fixture
def usual_compiler():
    """For a test of rounding, or of results that are equal to the bit."""


@pytest.fixture(autouse=True)
def quick_compiler(request, monkeypatch):
    """These tests spend most of their time in compiling tiny functions."""
    original = compiler.get_compile_options

    def get_compile_options(*args, **options):
        return original(*args, **options | {"env_options_overrides": _QUICK})

    if "usual_compiler" not in request.fixturenames:
        monkeypatch.setattr(compiler, "get_compile_options", get_compile_options)


@pytest.fixture
def late(monkeypatch):
    """Every call but a function's first is checked after the next, as in a long job."""
    monkeypatch.setattr(call, "PATIENCE_SECONDS", 1e-12)
