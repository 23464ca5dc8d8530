import platform

import pytest

from tests.support import run_python


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_copies_that_are_expected_reuse_their_pages(tmp_path):
    source = """
    import resource
    import numpy as np
    from graphdbg.backends.shared.heap import expect_copies

    def page_faults():
        for _ in range(3):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            [np.ones(1 << 19, np.uint8) for _ in range(12)]
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    print(page_faults())
    expect_copies(12 << 19)
    print(page_faults())
    """
    before, after = map(int, run_python(tmp_path, source).stdout.split())
    assert after < before / 10
