"""The trusted programs that run inside the sandbox, and start the answer in a process of its own.

They are sent there as text, so they use only each other and the standard library of Python 3.8 or newer. Every run
imports what they import, and `typing`, `json`, `signal` and `contextlib` would together cost more than a short program.
"""
