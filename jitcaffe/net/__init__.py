"""Nets: pycaffe's `Net`, and the internal API through which other packages use one.

That API consists of functions, since scripts and subclasses may give a `Net` attributes of any public name.
"""

from jitcaffe.net.net import Net, get_blob, get_executor, get_graph

__all__ = ["Net", "get_blob", "get_executor", "get_graph"]
