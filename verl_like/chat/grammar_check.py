"""A script that compiles the llguidance grammar on its stdin, and prints why it cannot be used, if it cannot.

It is a process of its own, since a short schema can overflow llguidance's stack, or take all the machine's memory.
"""

import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher

_MAX_MEMORY_BYTES = 2**29
_STACK_BYTES = 2**20  # Less than any thread of an engine has.

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        _, problems = thread.submit(LLMatcher.validate_grammar_with_warnings, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write("\n".join(problems).encode())  # A warning is of something that would not be enforced.
