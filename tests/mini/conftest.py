import pytest

import graphdbg.mini as tf


@pytest.fixture
def graph():
    with tf.Graph().as_default() as fresh:
        yield fresh


@pytest.fixture
def sess(graph):
    with tf.Session() as session:
        yield session
