"""The TrainEngine interface, its FSDP2 and Megatron backends, and their memory planning, offloading and saving."""
