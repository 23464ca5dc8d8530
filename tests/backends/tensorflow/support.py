"""Helpers that import no other framework."""

import linecache

import pytest

import graphdbg


def raised(call):
    with pytest.raises(graphdbg.NumericsError) as caught:
        call()
    return caught.value


def found(program):
    """The error of a program that is guarded with no target."""

    def watched():
        with graphdbg.guard():
            program()

    return raised(watched)


def code(place):
    """The source line of an origin."""
    return linecache.getline(place["file"], place["line"]).strip()
