"""The modules that take the place of Megatron's in a decoder layer, so that it runs on packed rows."""
