"""The code that runs inside a forward pass.

A hook adds nothing to the module tree, so names, `state_dict()` and `.to()` never see an adapter.
"""
