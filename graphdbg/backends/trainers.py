"""Asks the trainers that run on several frameworks, and so belong to no one adapter."""

import sys

from graphdbg.backends.protocol import Averaging
from graphdbg.backends.shared import keras


def current_averaging() -> Averaging | None:
    """How the trainer that is making the current call averages its results, if it does."""
    return keras.averaging_at(sys._getframe()) if keras.is_imported() else None
