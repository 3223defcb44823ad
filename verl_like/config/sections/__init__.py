"""The sections of the schema that belong to one feature. `schema.py` assembles them."""
