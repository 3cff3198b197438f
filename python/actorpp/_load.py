"""Loads the extension, after the torch whose libraries it links."""

import importlib

import _actorpp_program

_actorpp_program.require_torch()
_actorpp_program.use_this_environment()
importlib.import_module("torch")
