"""Environments: users' classes that reply and reward turn by turn, in processes of their own."""
