"""The commands that come before a run.

`check` validates a config with its data and rewards, `plan` estimates its memory and suggests a parallel layout, and
`doctor` tests the machine or cluster with a tiny model.
"""
