"""Executes the network that TensorRT-RTX's real parser makes of a model, as a check on ours.

network.py and layers.py import nothing from trtbisect. comparison.py sets them against the
emulator, and `python -m tests.oracle` does so for the zoo and onnx's operator cases.
"""
