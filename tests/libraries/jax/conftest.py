import pytest


@pytest.fixture(autouse=True)
def quick_compiler(monkeypatch):
    """These programs spend most of their time in compiling."""
    flags = [
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_use_fusion_emitters=false",
    ]
    monkeypatch.setenv("XLA_FLAGS", " ".join(flags))
