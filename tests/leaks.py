"""Counting what repeated calls leave behind."""

import gc
import sys

# Python's attribute cache keeps up to 4,096 of the names that C code looks up, which would pass for a slow leak.
clear_caches = sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache


def assert_no_leak(calls, *watched):
    """`calls` takes each of its paths at least 200 times, so that one lost block on any of them shows."""

    def census():
        calls()
        clear_caches()
        gc.collect()
        return [sys.getrefcount(each) for each in watched], sys.getallocatedblocks()

    _, (counts, blocks), (later_counts, later_blocks) = census(), census(), census()
    assert later_counts == counts
    assert later_blocks - blocks < 100
