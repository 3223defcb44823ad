"""Code rewards: running the code of a response against a task's tests, in a sandbox."""
