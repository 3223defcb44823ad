"""The sections of the schema, one file for each topic. `schema.py` assembles them."""
