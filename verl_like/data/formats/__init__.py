"""The formats of a dataset's records, and their conversion to the columns of verl and TRL."""
