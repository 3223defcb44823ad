"""Remote inference servers (`verl-like serve`) as a fleet: their client, their health, and weight sync to them."""
