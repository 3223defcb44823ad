"""The entry point of the process that compares answers for threads other than the main one."""

from verl_like.rewards.answers.time_limit import serve

if __name__ == "__main__":
    serve()
