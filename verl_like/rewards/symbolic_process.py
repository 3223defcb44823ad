"""The entry point of the process that compares formulas for threads other than the main one."""

from verl_like.rewards.symbolic import serve

if __name__ == "__main__":
    serve()
